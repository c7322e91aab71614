//! Compares tower-once with no layer, with plain Redis commands, and with the `idempotent` crate.
//!
//! Arguments: `process` or `redis` runs only that half, and `--chart FILE` draws the results.

mod chart;
mod in_process;
mod over_redis;
mod rivals;
mod samples;
#[path = "../../common/workload.rs"]
mod workload;

fn main() -> std::io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let without = |half: &str| !arguments.iter().any(|argument| argument == half);
    let mut tables = Vec::new();
    if without("redis") {
        tables.extend(in_process::run());
    }
    if without("process") {
        tables.extend(over_redis::run());
    }
    match arguments.iter().skip_while(|argument| *argument != "--chart").nth(1) {
        Some(path) => std::fs::write(path, chart::draw(&tables)),
        None => Ok(()),
    }
}
