//! This program again, as a server in a process of its own.

use std::env;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tower_once::BoxError;

/// It is killed when this is dropped.
pub struct Process {
    pub url: String,
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Process {
    pub async fn start(role: &str, variables: &[(&str, String)]) -> Result<Self, BoxError> {
        let mut command = Command::new(env::current_exe()?);
        #[cfg(not(test))]
        command.arg(role);
        #[cfg(test)]
        crate::tests::play(&mut command, role);
        command.env_remove("REDIS_URL").envs(variables.iter().cloned());
        // The failures that a drill causes would bury its table.
        command.stderr(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("the server has no output")?).lines();
        let mut process = Self { url: String::new(), child, output };
        process.url = process.wait_for("listening on ").await?;
        Ok(process)
    }

    /// Waits for a line that holds `text`, and gives the rest of it.
    pub async fn wait_for(&mut self, text: &str) -> Result<String, BoxError> {
        while let Some(line) = self.output.next_line().await? {
            if let Some((_, rest)) = line.split_once(text) {
                return Ok(rest.to_owned());
            }
        }
        Err(format!("a server ended before it said {text:?}; run `serve` to see its log").into())
    }

    /// As `kill -9` does.
    pub async fn kill(mut self) -> Result<(), BoxError> {
        Ok(self.child.kill().await?)
    }
}
