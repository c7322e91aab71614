//! Setting [`Jobs`] up.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::runner::{Jobs, Label};
use crate::engine::{Kind, limit_settings};
use crate::records::{Setup, record_settings};
use crate::response::stored::{Cookies, Keep};
use crate::store::Store;
use crate::{BoxError, ConfigError, Doubt, Resolution};

/// The settings of [`Jobs`].
#[must_use]
pub struct JobsBuilder {
    setup: Setup,
    label: Option<Arc<Label>>,
}

impl Jobs {
    /// Starts with the default settings.
    pub fn builder(store: impl Store) -> JobsBuilder {
        JobsBuilder { setup: Setup::new(Arc::new(store)), label: None }
    }
}

impl JobsBuilder {
    /// How long a job's record is kept once it is settled. Make it longer than the queue can take
    /// to deliver a message again. The default is 24 hours.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.setup.retention = retention;
        self
    }

    /// How long a duplicate waits for the first delivery to finish. The default is zero.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.setup.wait = Some(wait);
        self
    }

    /// Commits each job's record in the same transaction as the job's rows, so that those rows are
    /// written exactly once.
    ///
    /// Needs the feature `mysql`, `postgres` or `sqlite`, and a store on that database.
    ///
    /// If the job fails, its rows are rolled back. A job that succeeds without taking its
    /// transaction is in doubt. Effects outside the database are not covered, so use
    /// [`resumable`](Self::resumable) for a job that has both.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub fn transactional(mut self) -> Self {
        self.setup.is_transactional = true;
        self
    }

    /// The largest value that is stored, in bytes of JSON. The default is 1 MiB.
    pub fn max_value(mut self, bytes: usize) -> Self {
        self.setup.max_answer = bytes;
        self
    }

    /// Says how to look a job's effect up, so that a doubt settles itself. `Done` holds the job's
    /// value. See [`OnceBuilder::reconcile`](crate::OnceBuilder::reconcile).
    pub fn reconcile<F>(
        mut self,
        name: &str,
        find: impl Fn(Doubt) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Resolution<serde_json::Value>, BoxError>> + Send + 'static,
    {
        self.setup.reconcile(name, find);
        self
    }

    /// Makes the text that an operator sees beside a doubt, from the job's scope and key. The scope
    /// is not stored otherwise. The label is cut at 256 bytes.
    pub fn label(
        mut self,
        make: impl Fn(&str, &str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.label = Some(Arc::new(make));
        self
    }

    /// Says that every effect of a job is inside one of its [`steps`](crate::Attempt::steps), so
    /// that the next delivery may carry on where it stopped. A job that succeeds without taking its
    /// steps is in doubt.
    pub fn resumable(mut self) -> Self {
        self.setup.is_resumable = true;
        self
    }

    record_settings!(setup);
    limit_settings!(setup);

    /// Makes the runner.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or does not fit the store or another. The error names it.
    pub fn build(self) -> Result<Jobs, ConfigError> {
        let keep = Keep { max_body: Some(self.setup.max_answer), cookies: Cookies::Dropped };
        Ok(Jobs { records: self.setup.records(Kind::Job, keep)?, label: self.label })
    }
}

impl fmt::Debug for JobsBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobsBuilder").finish_non_exhaustive()
    }
}
