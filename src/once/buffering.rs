//! The limits on reading request bodies, beside each one's size.

use std::time::Duration;

use super::OnceBuilder;
use super::options::Options;
use crate::ConfigError;
use crate::engine::check_lifetime;
use crate::request::Budget;
use crate::request::buffer::Bounds;

const DEFAULT_BUDGET: usize = 256 << 20;

#[derive(Clone)]
pub(super) struct Buffering {
    budget: Budget,
    max_buffered: Option<usize>,
    max_stream_pause: Duration,
}

impl Default for Buffering {
    fn default() -> Self {
        let max_stream_pause = Duration::from_secs(10);
        Self { budget: Budget::default(), max_buffered: None, max_stream_pause }
    }
}

impl<S> OnceBuilder<S> {
    /// How many bytes of request bodies this layer, and those from its `to_builder`, may hold
    /// together until their handlers have read them. The default is 256 MiB, or 16 times
    /// `max_request_body` if that is more.
    ///
    /// Past it, a request is refused at once as `store-unavailable`, which clients retry. Bodies
    /// of up to 16 KiB are not counted, and always pass.
    pub fn max_buffered_bodies(mut self, bytes: usize) -> Self {
        self.options.buffering.max_buffered = Some(bytes);
        self
    }

    /// How long a gRPC call with a key may send nothing before it is refused as `body-unreadable`.
    /// The default is 10 s.
    ///
    /// The layer reads the whole request first, so a client that waits for a reply before its next
    /// message would wait for good. Raise this for a slow client stream.
    pub fn max_stream_pause(mut self, pause: Duration) -> Self {
        self.options.buffering.max_stream_pause = pause;
        self
    }
}

impl Options {
    pub(super) fn check_buffering(&self) -> Result<(), ConfigError> {
        if self.bounds().max_buffered < self.max_request_body {
            let problem = "must be at least `max_request_body`";
            return Err(ConfigError::new("max_buffered_bodies", problem));
        }
        check_lifetime("max_stream_pause", self.buffering.max_stream_pause)
    }

    pub(super) fn bounds(&self) -> Bounds<'_> {
        let default = self.max_request_body.saturating_mul(16).max(DEFAULT_BUDGET);
        Bounds {
            max_length: self.max_request_body,
            max_time: self.settings.limits.max_run,
            max_stream_pause: self.buffering.max_stream_pause,
            budget: &self.buffering.budget,
            max_buffered: self.buffering.max_buffered.unwrap_or(default),
        }
    }
}
