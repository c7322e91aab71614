//! Throwaway servers on loopback, for tests and benchmarks.

mod process;

pub use process::{Process, eventually, free_port};
