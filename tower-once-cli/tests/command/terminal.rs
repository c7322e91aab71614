//! What happens only on a terminal, which util-linux's `script` provides.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use sqlx::{Connection, Executor, SqliteConnection};
use tower_once::OnDoubt;

use crate::site::{PROGRAM, Site, doubt, retry};

struct Terminal {
    script: Child,
    screen: Vec<u8>,
}

impl Terminal {
    fn run(site: &Site, line: &str) -> Self {
        let line = format!("'{PROGRAM}' '{}' {line}", site.options.join("' '"));
        let mut script = Command::new("script");
        script.args(["--quiet", "--return", "--command", &line, "/dev/null"]).env("SHELL", "sh");
        let script = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        Self { script: script.expect("util-linux's `script` is installed"), screen: Vec::new() }
    }

    fn wait_for(&mut self, text: &str) {
        while !self.screen.ends_with(text.as_bytes()) {
            let mut byte = [0];
            let read = self.script.stdout.as_mut().unwrap().read_exact(&mut byte);
            assert!(read.is_ok(), "no {text:?} in {:?}", String::from_utf8_lossy(&self.screen));
            self.screen.extend(byte);
        }
    }

    fn answer(mut self, answer: &str, outcome: &str) -> i32 {
        writeln!(self.script.stdin.as_mut().unwrap(), "{answer}").unwrap();
        self.wait_for(outcome);
        self.status()
    }

    fn status(mut self) -> i32 {
        self.script.wait().unwrap().code().unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // Both fail only if it has already ended.
        let _ = self.script.kill();
        let _ = self.script.wait();
    }
}

#[tokio::test]
async fn a_change_asks_and_checks_the_record_again_after_the_answer() {
    let site = Site::sqlite().await;
    let once = site.layer().build().unwrap();
    let id = doubt(&once, "k").await;
    let ask = || {
        let mut terminal = Terminal::run(&site, &format!("resolve {id} --no-effect"));
        terminal.wait_for("NO EFFECT");
        terminal.wait_for("[y/N]");
        terminal
    };
    for answer in ["", "n", "yep"] {
        assert_eq!(ask().answer(answer, "nothing was changed"), 4);
    }

    let asking = ask();
    doubt(&site.layer().on_doubt(OnDoubt::Rerun).build().unwrap(), "k").await;
    assert_eq!(asking.answer("y", "look the effect up again"), 5);
    assert_ne!(retry(&once, "k").await.body(), "ran");

    assert_eq!(ask().answer("Yes", "Resolved."), 0);
    assert_eq!(retry(&once, "k").await.body(), "ran");
}

#[tokio::test]
async fn a_long_scan_shows_progress() {
    let site = Site::sqlite().await;
    let mut blocker = SqliteConnection::connect(&site.options[1]).await.unwrap();
    blocker.execute("BEGIN EXCLUSIVE").await.unwrap();
    let mut terminal = Terminal::run(&site, "doubts");
    terminal.wait_for("0 doubts so far");
    blocker.execute("ROLLBACK").await.unwrap();
    terminal.wait_for("\rThere are no doubts");
    assert_eq!(terminal.status(), 0);
}
