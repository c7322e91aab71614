//! How the command fails: with one line and an exit status.

use std::error::Error;
use std::process::ExitCode;
use std::{env, io, iter};

use tower_once::ConfigError;
use tower_once::store::StoreError;

use crate::text::printable;

/// The library's messages name its own methods, where an operator has these flags.
const FLAGS: [(&str, &str); 4] = [
    ("connect_cluster", "--cluster"),
    ("connect_sentinel", "--sentinel"),
    ("tls_ca", "--tls-ca"),
    ("tls_identity", "--tls-cert"),
];

/// Scripts rely on these numbers.
#[derive(Clone, Copy)]
pub enum Status {
    Failed = 1,
    Usage = 2,
    NotFound = 3,
    Refused = 4,
    LookAgain = 5,
    Unsafe = 6,
}

pub struct Failure {
    status: Status,
    message: Option<String>,
}

impl Failure {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: Some(message.into()) }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Status::Usage, message)
    }

    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(Status::Refused, message)
    }

    pub fn failed(what: &str, error: &(dyn Error + 'static)) -> Self {
        Self::new(Status::Failed, format!("{what}: {}", explain(error)))
    }

    /// The line to print. A URL in the wrong place would be quoted, so every URL is cut out.
    pub fn message(&self) -> Option<String> {
        let mut message = self.message.clone()?;
        for argument in env::args_os() {
            let argument = argument.to_string_lossy();
            let value = argument.strip_prefix("--").and_then(|flag| flag.split_once('='));
            let value = value.map_or(&*argument, |(_, value)| value);
            if value.contains("://") {
                message = message.replace(value, "<URL>");
            }
        }
        Some(printable(&message))
    }

    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(self.status as u8)
    }
}

/// An error and its causes, on one line.
pub fn explain(error: &(dyn Error + 'static)) -> String {
    let mut line = error.to_string();
    for cause in iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line} ({cause})");
        }
    }
    FLAGS.iter().fold(line, |line, (method, flag)| line.replace(method, flag))
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::new(Status::Failed, explain(&error))
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::usage(explain(&error))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // The reader has seen enough, as `head` has.
            io::ErrorKind::BrokenPipe => Self { status: Status::Failed, message: None },
            _ => Self::failed("cannot use the terminal or write the output", &error),
        }
    }
}
