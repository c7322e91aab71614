//! Setting [`Jobs`] up.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;

use super::{Jobs, Label, as_response};
use crate::guard::limit_settings;
use crate::store::Store;
use crate::{BoxError, ConfigError, Doubt, OnDoubt, OnceBuilder, Resolution};

/// The settings of [`Jobs`].
#[must_use]
pub struct JobsBuilder {
    pub(in crate::once) once: OnceBuilder<Arc<dyn Store>>,
    pub(super) label: Option<Arc<Label>>,
    pub(super) has_transactions: bool,
}

impl JobsBuilder {
    /// How long a job's record is kept once settled. Make it longer than the queue can take to
    /// deliver a message again. The default is 24 h.
    pub fn retention(self, retention: Duration) -> Self {
        Self { once: self.once.retention(retention), ..self }
    }

    /// Keeps records for good (1,000 years).
    pub fn retain_forever(self) -> Self {
        Self { once: self.once.retain_forever(), ..self }
    }

    /// How long a duplicate waits for the first to finish. The default is zero.
    pub fn wait(self, wait: Duration) -> Self {
        Self { once: self.once.wait(wait), ..self }
    }

    /// What a delivery gets after a run that may have taken effect. The default is
    /// [`OnDoubt::Refuse`].
    pub fn on_doubt(self, on_doubt: OnDoubt) -> Self {
        Self { once: self.once.on_doubt(on_doubt), ..self }
    }

    /// Completes each job's record in the transaction that the job writes through, its
    /// [`tx`](crate::Attempt::tx), so that its rows are written exactly once.
    ///
    /// Needs the feature `mysql`, `postgres` or `sqlite`, and a store on that database.
    ///
    /// Every ending but a success rolls back. Effects outside the database are not covered, and
    /// after a crash can happen again: use [`resumable`](Self::resumable) for a job that has both.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub fn transactional(mut self) -> Self {
        self.once.options.transactional = true;
        self
    }

    /// The largest value that is stored, in bytes of JSON. The default is 1 MiB.
    pub fn max_value(self, bytes: usize) -> Self {
        Self { once: self.once.max_response_body(bytes), ..self }
    }

    /// Says how to look a job's effect up, so that a doubt settles itself. `Done` holds the job's
    /// value. See [`OnceBuilder::reconcile`].
    pub fn reconcile<F>(self, name: &str, find: impl Fn(Doubt) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Resolution<serde_json::Value>, BoxError>> + Send + 'static,
    {
        Self {
            once: self.once.reconcile(name, move |doubt| find(doubt).map_ok(as_response)),
            ..self
        }
    }

    /// How long an effect can still land after its run has ended. See [`OnceBuilder::grace`].
    pub fn grace(self, grace: Duration) -> Self {
        Self { once: self.once.grace(grace), ..self }
    }

    /// How long an unsettled record is kept. The default is 30 days, or `retention` if that is set.
    pub fn doubt_retention(self, retention: Duration) -> Self {
        Self { once: self.once.doubt_retention(retention), ..self }
    }

    /// Makes what an operator should see beside a doubt, from the job's scope and key. The scope
    /// is not stored otherwise. It is cut at 256 bytes.
    pub fn label(
        self,
        make: impl Fn(&str, &str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { label: Some(Arc::new(make)), ..self }
    }

    /// Says that every effect of a job is inside one of its [`steps`](crate::Attempt::steps), so
    /// that the next delivery may carry on where it stopped.
    pub fn resumable(self) -> Self {
        Self { once: self.once.resumable(), ..self }
    }

    /// How many steps a job may have. The default is 64.
    pub fn max_steps(self, steps: usize) -> Self {
        Self { once: self.once.max_steps(steps), ..self }
    }

    /// How many bytes of JSON the values of a job's steps may take. The default is 64 KiB.
    pub fn max_step_values(self, bytes: usize) -> Self {
        Self { once: self.once.max_step_values(bytes), ..self }
    }

    limit_settings!(once.options.settings);

    /// Makes the runner.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or does not fit the store or another. The error names it.
    pub fn build(self) -> Result<Jobs, ConfigError> {
        if self.once.options.transactional && !self.has_transactions {
            let cure = "needs a `MySqlStore`, `PostgresStore` or `SqliteStore`";
            return Err(ConfigError::new("transactional", cure));
        }
        Ok(Jobs { once: self.once.build()?, label: self.label })
    }
}

impl fmt::Debug for JobsBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobsBuilder").finish_non_exhaustive()
    }
}
