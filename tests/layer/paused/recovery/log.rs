//! What a test's own thread logs.

use std::io;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tracing::Dispatch;
use tracing::subscriber::{DefaultGuard, NoSubscriber};

/// While there is only one subscriber, a thread without it can turn an event off for all threads.
static SECOND_SUBSCRIBER: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));

pub(super) struct Log {
    text: Text,
    _subscription: DefaultGuard,
}

#[derive(Clone, Default)]
struct Text(Arc<Mutex<Vec<u8>>>);

impl io::Write for Text {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Log {
    pub(super) fn start() -> Self {
        LazyLock::force(&SECOND_SUBSCRIBER);
        let text = Text::default();
        let writer = text.clone();
        let format = tracing_subscriber::fmt().with_ansi(false).with_writer(move || writer.clone());
        Self { text, _subscription: tracing::subscriber::set_default(format.finish()) }
    }

    #[track_caller]
    pub(super) fn assert_line(&self, parts: &[&str]) {
        let text = String::from_utf8_lossy(&self.text.0.lock()).into_owned();
        let is_there = text.lines().any(|line| parts.iter().all(|part| line.contains(part)));
        assert!(is_there, "no line has {parts:?}:\n{text}");
    }
}
