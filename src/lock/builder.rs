//! Setting a [`LockLayer`] up.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::LockLayer;
use super::layer::Inner;
use crate::engine::{Engine, Kind, Shared, Terms, check_lifetime, check_wait};
use crate::guard::{Settings, http_settings, limit_settings};
use crate::request::User;
use crate::{ConfigError, RecordId};

/// The settings of a [`LockLayer`].
#[derive(Clone)]
#[must_use]
pub struct LockBuilder {
    pub(super) shared: Arc<Shared>,
    pub(super) settings: Settings,
    pub(super) name: String,
    pub(crate) by_user_id: bool,
    wait: Duration,
    cooldown: Duration,
}

impl LockBuilder {
    pub(super) fn new(shared: Arc<Shared>, settings: Settings) -> Self {
        let name = "lock".to_owned();
        Self {
            shared,
            settings,
            name,
            by_user_id: false,
            wait: Duration::ZERO,
            cooldown: Duration::ZERO,
        }
    }

    /// Layers with one name, store, namespace and scope share each user's lock. The default is
    /// `"lock"`.
    pub fn name(mut self, name: &str) -> Self {
        self.name = name.to_owned();
        self
    }

    /// Knows a user by their id alone, wherever the scope found it. Without this, user `42` from a
    /// header and user `42` from an extension hold different locks.
    ///
    /// Set it on every layer of this name. Every part of the scope must then give an id that
    /// authentication vouches for, or a visitor could take a user's lock. The id of `a.and(b)` is
    /// the two ids with `/` between them.
    pub fn by_user_id(mut self) -> Self {
        self.by_user_id = true;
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
        let terms = Terms::new(Kind::Lock, self.cooldown, self.wait, self.settings.limits);
        let engine = Engine::new(Arc::clone(&self.shared), terms);
        Ok(LockLayer(Arc::new(Inner { options: self, engine })))
    }
}

impl LockBuilder {
    /// The record that is this user's lock.
    pub(super) fn record_id(&self, user: &User<'_>) -> RecordId {
        let user = if self.by_user_id { &User::by_id(user.id()) } else { user };
        user.record_id(&self.settings.namespace, Kind::Lock, &[self.name.as_bytes()])
    }

    /// The lock that the routes take for the user with this id, if there is no doubt which.
    pub(super) fn record_id_of(&self, id: &str) -> Result<RecordId, ConfigError> {
        let scope = &self.settings.scope;
        let user = if self.by_user_id { Some(User::by_id(id.as_bytes())) } else { scope.sole(id) };
        let cure =
            "must be set on every lock of this name, for `run` under a scope with `and` or `or`";
        let user = user.ok_or_else(|| ConfigError::new("by_user_id", cure))?;
        if !scope.can_find(id) {
            let cure = "must be an id that the lock's scope can find, such as `tenant/user` for \
                        `and`, or `all` for `Scope::shared()`: give a worker the routes' scope";
            return Err(ConfigError::new("user", cure));
        }
        Ok(self.record_id(&user))
    }
}

impl fmt::Debug for LockBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
