//! What the layer logs during a request.

use std::io;
use std::sync::{Arc, LazyLock, Mutex};

use testbed::eventually;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

/// While only one subscriber exists, a thread without it that first reaches a log statement turns
/// that statement off for all. So another always exists.
static SECOND_SUBSCRIBER: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));

/// Warnings and errors, as text.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    /// Runs `work`, and keeps what it logs.
    pub fn during<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        LazyLock::force(&SECOND_SUBSCRIBER);
        let log = self.clone();
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        work.with_subscriber(subscriber.with_ansi(false).with_writer(move || log.clone()).finish())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }

    pub async fn assert_has(&self, text: &str) {
        let what = format!("the log has {text:?}, after {:?}", self.text());
        eventually(&what, async || self.text().contains(text).then_some(())).await;
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
