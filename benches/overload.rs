//! Loads that are too much, each beside its control. Needs Linux.
//!
//! `cargo bench --bench overload --features mysql,postgres [-- spike | crowd | responses | uploads | multipart]`

#[path = "overload/bodies.rs"]
mod bodies;
#[path = "overload/database.rs"]
mod database;

use std::process::Command;

const LOADS: [&str; 5] = ["spike", "crowd", "responses", "uploads", "multipart"];

/// Each side of a load gets a process of its own, so that the peak of its memory is its own too.
fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-')));
    if let [load, side] = &arguments[..] {
        return measure(load, side == "measured");
    }
    for load in LOADS.into_iter().filter(|load| arguments.iter().all(|wanted| wanted == load)) {
        let run = |side| {
            let status = Command::new(std::env::current_exe().unwrap()).args([load, side]).status();
            assert!(status.unwrap().success());
        };
        std::thread::scope(|threads| {
            // These two mostly sleep, so their sides can run together and meet the same noise.
            if matches!(load, "spike" | "crowd") {
                threads.spawn(|| run("control"));
            } else {
                run("control");
            }
            run("measured");
        });
    }
}

#[tokio::main]
async fn measure(load: &str, is_measured: bool) {
    let result = match load {
        "spike" => database::spike(is_measured).await,
        "crowd" => database::crowd(is_measured).await,
        "responses" => bodies::large_responses(is_measured).await,
        "uploads" => bodies::stalled_uploads(is_measured).await,
        "multipart" => bodies::multipart_header(is_measured).await,
        _ => panic!("the loads are {LOADS:?}"),
    };
    println!("{load:<10} {:<8} {result}", if is_measured { "layer" } else { "control" });
}
