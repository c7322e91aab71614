//! The settings that the engine obeys, and their valid ranges.

use std::time::Duration;

use crate::BoxError;

const YEAR: Duration = Duration::from_hours(365 * 24);
/// The longest that a record is kept. Stores need no notion of "never expires".
pub(crate) const FOREVER: Duration = Duration::from_hours(1000 * 365 * 24);

/// What a record stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Key,
    Content,
    /// Can be claimed only if it was issued.
    Token,
    /// Leaves nothing behind but its cooldown.
    Lock,
}

impl Kind {
    /// Part of every record id, so never to be changed.
    pub(crate) fn label(self) -> &'static [u8] {
        match self {
            Self::Key => b"key",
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
    /// the handler heeds [`Attempt::earlier_run_in_doubt`](crate::Attempt::earlier_run_in_doubt).
    Rerun,
}

#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub(crate) kind: Kind,
    /// How long a settled record is kept. For a lock, the cooldown.
    pub(crate) retention: Duration,
    pub(crate) wait: Duration,
    pub(crate) on_doubt: OnDoubt,
    pub(crate) transactional: bool,
    pub(crate) limits: Limits,
    pub(crate) namespace: String,
    /// How long an unsettled record is kept.
    pub(crate) doubt_retention: Duration,
    pub(crate) grace: Duration,
    /// Its name.
    pub(crate) reconciler: Option<String>,
    pub(crate) resumable: bool,
    pub(crate) max_steps: usize,
    pub(crate) max_step_values: usize,
}

impl Terms {
    /// With no transaction, reconciler or steps.
    pub(crate) fn new(kind: Kind, retention: Duration, wait: Duration, limits: Limits) -> Self {
        Self {
            kind,
            retention,
            wait,
            on_doubt: OnDoubt::Refuse,
            transactional: false,
            limits,
            namespace: String::new(),
            doubt_retention: retention,
            grace: Duration::ZERO,
            reconciler: None,
            resumable: false,
            max_steps: 0,
            max_step_values: 0,
        }
    }

    /// Whether a doubt can be run again with no operator, once its grace has passed.
    pub(crate) fn recovers(&self) -> bool {
        self.resumable || self.reconciler.is_some()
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

impl Limits {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let millisecond = Duration::from_millis(1);
        check("lease", (10 * millisecond..=YEAR).contains(&self.lease), "must be 10 ms to a year")?;
        for (setting, value) in [("max_run", self.max_run), ("store_timeout", self.store_timeout)] {
            check(setting, (millisecond..=YEAR).contains(&value), "must be 1 ms to a year")?;
        }
        check("max_detached", self.max_detached > 0, "must not be zero")
    }
}

/// Checks a setting that says how long a record lives.
pub(crate) fn check_lifetime(setting: &'static str, value: Duration) -> Result<(), ConfigError> {
    let valid = (Duration::from_millis(1)..=FOREVER).contains(&value);
    check(setting, valid, "must be 1 ms to 1,000 years")
}

pub(crate) fn check_wait(value: Duration) -> Result<(), ConfigError> {
    check("wait", value <= YEAR, "must be a year at most")
}

fn check(setting: &'static str, valid: bool, problem: &'static str) -> Result<(), ConfigError> {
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
