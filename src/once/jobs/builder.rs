//! Setting [`Jobs`] up.

use std::sync::Arc;
use std::time::Duration;

use super::Jobs;
use crate::guard::limit_settings;
use crate::store::Store;
use crate::{ConfigError, OnDoubt, OnceBuilder};

/// The settings of [`Jobs`].
#[derive(Debug)]
#[must_use]
pub struct JobsBuilder {
    pub(super) once: OnceBuilder<Arc<dyn Store>>,
}

impl JobsBuilder {
    /// How long a job's record is kept once settled. Make it longer than the queue can take to
    /// deliver a message again. The default is 24 h.
    pub fn retention(self, retention: Duration) -> Self {
        Self { once: self.once.retention(retention) }
    }

    /// Keeps records for good (1,000 years).
    pub fn retain_forever(self) -> Self {
        Self { once: self.once.retain_forever() }
    }

    /// How long a duplicate waits for the first to finish. The default is zero.
    pub fn wait(self, wait: Duration) -> Self {
        Self { once: self.once.wait(wait) }
    }

    /// What a delivery gets after a run that may have taken effect. The default is
    /// [`OnDoubt::Refuse`].
    pub fn on_doubt(self, on_doubt: OnDoubt) -> Self {
        Self { once: self.once.on_doubt(on_doubt) }
    }

    /// The largest value that is stored, in bytes of JSON. The default is 1 MiB.
    pub fn max_value(self, bytes: usize) -> Self {
        Self { once: self.once.max_response_body(bytes) }
    }

    limit_settings!(once.options.settings);

    /// Makes the runner.
    ///
    /// # Errors
    ///
    /// If a setting is out of range. The error names it.
    pub fn build(self) -> Result<Jobs, ConfigError> {
        self.once.build().map(Jobs)
    }
}
