//! The operator's command: find a submit, read its record and settle a doubt.
//!
//! Its manual is `docs/command.md`.

mod arguments;
mod change;
mod check;
mod connect;
mod doubts;
mod erase;
mod failure;
mod finding;
mod lookup;
mod records;
mod resolve;
mod scope;
mod show;
mod steps;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use arguments::{Action, Arguments};
use failure::Failure;
use records::Records;

#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            if let Some(message) = failure.message() {
                // With no standard error, the exit status is all that can be said.
                let _ = writeln!(io::stderr(), "error: {message}");
            }
            failure.exit_code()
        }
    }
}

async fn run() -> Result<(), Failure> {
    let Arguments { place, action } = Arguments::read()?;
    match action {
        Action::Doubts(listing) => doubts::run(&Records::open(&place, None).await?, &listing).await,
        Action::Show(showing) => show::run(&Records::open(&place, None).await?, &showing).await,
        Action::Resolve(resolving) => {
            resolve::run(&Records::open(&place, resolving.max_bytes).await?, &resolving).await
        }
        Action::Erase(erasing) => erase::run(&Records::open(&place, None).await?, &erasing).await,
        Action::Check => check::run(&place).await,
    }
}
