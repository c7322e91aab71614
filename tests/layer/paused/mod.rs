//! Behaviour that is the same on every store, tested on the memory store and a paused clock.

mod bad_input;
mod bodies;
mod browsers;
mod identity;
mod locks;
mod outcomes;
mod services;
mod settings;
mod store_faults;
mod tokens;
mod waiting;
