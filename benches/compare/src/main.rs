//! Compares tower-once with no layer, with plain Redis commands, and with the crates `idempotent`
//! and `dbos`.
//!
//! Arguments: `process`, `redis` or `steps` runs only that part, and `--chart FILE` draws the results.

mod chart;
mod in_process;
mod over_redis;
mod rivals;
mod samples;
mod steps;
#[path = "../../common/workload.rs"]
mod workload;

fn main() -> std::io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let is_named = |part: &str| arguments.iter().any(|argument| argument == part);
    let wants = |part| is_named(part) || !["process", "redis", "steps"].into_iter().any(is_named);
    let mut tables = Vec::new();
    if wants("process") {
        tables.extend(in_process::run());
    }
    if wants("redis") {
        tables.extend(over_redis::run());
    }
    if wants("steps") {
        tables.push(steps::run());
    }
    match arguments.iter().skip_while(|argument| *argument != "--chart").nth(1) {
        Some(path) => std::fs::write(path, chart::draw(&tables)),
        None => Ok(()),
    }
}
