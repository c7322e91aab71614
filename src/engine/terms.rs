//! The settings that the engine obeys, and their valid ranges.

use std::time::Duration;

use crate::BoxError;

const YEAR: Duration = Duration::from_hours(365 * 24);
/// The longest that a record is kept. Stores need no notion of "never expires".
pub(crate) const FOREVER: Duration = Duration::from_hours(1000 * 365 * 24);

/// How long a free value stays to block a late copy of the claim that it replaced.
pub(crate) const FREE_LIFETIME: Duration = Duration::from_mins(5);

/// What a record is identified by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Key,
    Content,
    /// Can be claimed only if it was issued.
    Token,
    Job,
    Lock,
}

/// What accounts for a run's effects, and so what follows if it fails or crashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Nothing does, so the submit is in doubt.
    Plain,
    /// They are all in one transaction with the record, which is rolled back.
    Transactional,
    /// They are all in steps, so a retry resumes the submit.
    Steps,
    /// The record is a lock, which leaves nothing behind but its cooldown.
    Lock,
}

impl Kind {
    /// Part of every record id, so never to be changed.
    pub(crate) fn label(self) -> &'static [u8] {
        match self {
            Self::Key | Self::Job => b"key",
            Self::Content => b"content",
            Self::Token => b"token",
            Self::Lock => b"lock",
        }
    }
}

/// What a retry gets when an earlier run may or may not have taken effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnDoubt {
    /// The `in-doubt` refusal, until a reconciler or an operator settles the record, or it
    /// expires.
    #[default]
    Refuse,
    /// One retry at a time takes the record over and runs. **The effect can happen twice**, unless
    /// the handler checks [`Attempt::earlier_run_in_doubt`](crate::Attempt::earlier_run_in_doubt).
    Rerun,
}

#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub(crate) kind: Kind,
    pub(crate) mode: Mode,
    /// How long a settled record is kept. For a lock, the cooldown.
    pub(crate) retention: Duration,
    pub(crate) wait: Duration,
    pub(crate) on_doubt: OnDoubt,
    pub(crate) limits: Limits,
    pub(crate) namespace: String,
    /// How long an unsettled record is kept.
    pub(crate) doubt_retention: Duration,
    pub(crate) grace: Duration,
    /// The reconciler's name.
    pub(crate) reconciler: Option<String>,
    pub(crate) lookup_timeout: Duration,
    pub(crate) max_steps: usize,
    pub(crate) max_step_values: usize,
}

impl Terms {
    /// With no transaction, reconciler or steps.
    pub(crate) fn new(kind: Kind, retention: Duration, wait: Duration, limits: Limits) -> Self {
        Self {
            kind,
            mode: if kind == Kind::Lock { Mode::Lock } else { Mode::Plain },
            retention,
            wait,
            on_doubt: OnDoubt::Refuse,
            limits,
            namespace: "once".to_owned(),
            doubt_retention: retention,
            grace: Duration::ZERO,
            reconciler: None,
            lookup_timeout: limits.max_run,
            max_steps: 64,
            max_step_values: 64 << 10,
        }
    }

    /// Checks the settings that every kind of record has.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let (Limits { lease, max_run, store_timeout, max_detached, .. }, millisecond) =
            (self.limits, Duration::from_millis(1));
        check("namespace", !self.namespace.is_empty(), "must not be empty")?;
        check("lease", (10 * millisecond..=YEAR).contains(&lease), "must be 10 ms to a year")?;
        for (setting, value) in [("max_run", max_run), ("store_timeout", store_timeout)] {
            check(setting, (millisecond..=YEAR).contains(&value), "must be 1 ms to a year")?;
        }
        check("max_detached", max_detached > 0, "must not be zero")?;
        check("wait", self.wait <= YEAR, "must be a year at most")
    }

    /// Whether a doubt can be run again with no operator, once its grace has passed.
    pub(crate) fn recovers(&self) -> bool {
        self.mode == Mode::Steps || self.reconciler.is_some()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) lease: Duration,
    pub(crate) max_run: Duration,
    pub(crate) store_timeout: Duration,
    pub(crate) max_waiters: usize,
    pub(crate) max_detached: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(30),
            max_run: Duration::from_mins(10),
            store_timeout: Duration::from_secs(1),
            max_waiters: 16_384,
            max_detached: 16_384,
        }
    }
}

/// Checks a setting that says how long a record lives.
pub(crate) fn check_lifetime(setting: &'static str, value: Duration) -> Result<(), ConfigError> {
    let valid = (Duration::from_millis(1)..=FOREVER).contains(&value);
    check(setting, valid, "must be 1 ms to 1,000 years")
}

pub(crate) fn check(
    setting: &'static str,
    valid: bool,
    problem: &'static str,
) -> Result<(), ConfigError> {
    if valid { Ok(()) } else { Err(ConfigError::new(setting, problem)) }
}

/// A builder was given a setting that cannot work.
#[derive(Debug, thiserror::Error)]
#[error("`{setting}` {problem}")]
pub struct ConfigError {
    setting: &'static str,
    problem: &'static str,
    source: Option<BoxError>,
}

impl ConfigError {
    pub(crate) fn new(setting: &'static str, problem: &'static str) -> Self {
        Self { setting, problem, source: None }
    }

    pub(crate) fn caused_by(self, source: impl Into<BoxError>) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    /// The name of the builder's method or argument.
    pub fn setting(&self) -> &'static str {
        self.setting
    }
}

/// The builder methods for the engine's limits, for a builder that has `namespace` and `limits` at
/// this path.
macro_rules! limit_settings {
    ($($settings:ident).+) => {
        /// Separates applications that share a store. The default is `"once"`.
        pub fn namespace(mut self, namespace: &str) -> Self {
            self.$($settings).+.namespace = namespace.to_owned();
            self
        }

        /// How long a claim lasts unless it is renewed. While the handler runs, the claim is
        /// renewed after each third of this time. The default is 30 seconds.
        pub fn lease(mut self, lease: std::time::Duration) -> Self {
            self.$($settings).+.limits.lease = lease;
            self
        }

        /// How long a run may take, its response's body included. After that it is cancelled, and
        /// its outcome is unknown. The default is 10 minutes.
        pub fn max_run(mut self, max_run: std::time::Duration) -> Self {
            self.$($settings).+.limits.max_run = max_run;
            self
        }

        /// The deadline on each call to the store, reconnecting included. The default is 1 second.
        pub fn store_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.$($settings).+.limits.store_timeout = timeout;
            self
        }

        /// How many duplicates may wait at a time. Further duplicates are refused at once. The
        /// default is 16,384.
        pub fn max_waiters(mut self, max_waiters: usize) -> Self {
            self.$($settings).+.limits.max_waiters = max_waiters;
            self
        }

        /// How many background tasks there may be before new work is refused as
        /// `store-unavailable`: runs whose caller has left, streamed responses, and writes that
        /// are being retried. The default is 16,384.
        pub fn max_detached(mut self, max_detached: usize) -> Self {
            self.$($settings).+.limits.max_detached = max_detached;
            self
        }
    };
}

pub(crate) use limit_settings;
