//! Setting a [`LockLayer`] up.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::LockLayer;
use super::layer::Inner;
use crate::engine::{Engine, Kind, Shared, Terms, check_lifetime, check_wait};
use crate::guard::{Settings, http_settings, limit_settings};
use crate::{ConfigError, OnDoubt};

/// The settings of a [`LockLayer`].
#[derive(Clone)]
#[must_use]
pub struct LockBuilder {
    pub(super) shared: Arc<Shared>,
    pub(super) settings: Settings,
    pub(super) name: String,
    wait: Duration,
    cooldown: Duration,
}

impl LockBuilder {
    pub(super) fn new(shared: Arc<Shared>, settings: Settings) -> Self {
        let name = "lock".to_owned();
        Self { shared, settings, name, wait: Duration::ZERO, cooldown: Duration::ZERO }
    }

    /// Layers with one name, store, namespace and scope share each user's lock. The default is
    /// `"lock"`.
    pub fn name(mut self, name: &str) -> Self {
        self.name = name.to_owned();
        self
    }

    /// How long a request waits for the lock before it is refused as `busy`. The default is zero.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }

    /// How long the user is refused as `cooling-down` after a success, or after a run that may
    /// have been one. The default is zero.
    pub fn cooldown(mut self, cooldown: Duration) -> Self {
        self.cooldown = cooldown;
        self
    }

    limit_settings!(settings);
    http_settings!(settings);

    /// Makes the layer.
    ///
    /// # Errors
    ///
    /// If a setting is out of range. The error names it.
    pub fn build(self) -> Result<LockLayer, ConfigError> {
        self.settings.check()?;
        check_wait(self.wait)?;
        if !self.cooldown.is_zero() {
            check_lifetime("cooldown", self.cooldown)?;
        }
        if self.name.is_empty() {
            return Err(ConfigError::new("name", "must not be empty"));
        }
        let terms = Terms {
            kind: Kind::Lock,
            retention: self.cooldown,
            wait: self.wait,
            on_doubt: OnDoubt::Refuse,
            limits: self.settings.limits,
        };
        let engine = Engine::new(Arc::clone(&self.shared), terms, None);
        Ok(LockLayer(Arc::new(Inner { options: self, engine })))
    }
}

impl fmt::Debug for LockBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
