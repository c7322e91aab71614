//! Setting a [`LockLayer`] up.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::layer::{LockInner, LockLayer};
use crate::engine::{Engine, Kind, Limits, Shared, Terms, check, check_lifetime, limit_settings};
use crate::guard::{HttpSettings, http_settings};
use crate::store::LockStore;
use crate::{ConfigError, Scope};

/// The settings of a [`LockLayer`].
#[derive(Clone)]
#[must_use]
pub struct LockBuilder {
    shared: Arc<Shared>,
    /// The lock's cooldown is their retention.
    terms: Terms,
    http: HttpSettings,
    name: String,
    by_user_id: bool,
}

impl LockLayer {
    /// Starts with the default settings: no waiting and no cooldown.
    pub fn builder(store: impl LockStore, scope: Scope) -> LockBuilder {
        LockBuilder {
            shared: Shared::new(store.into_store()),
            terms: Terms::new(Kind::Lock, Duration::ZERO, Duration::ZERO, Limits::default()),
            by_user_id: scope.finds_only_users(),
            http: HttpSettings::new(scope),
            name: "lock".to_owned(),
        }
    }

    /// Starts from this layer's settings and store, for another route. Calling `drain` on either
    /// layer waits for both.
    pub fn to_builder(&self) -> LockBuilder {
        let LockInner { engine, http, name, by_user_id } = &*self.0;
        LockBuilder {
            shared: Arc::clone(&engine.shared),
            terms: engine.terms.clone(),
            http: http.for_another_route(),
            name: name.clone(),
            by_user_id: *by_user_id,
        }
    }
}

impl LockBuilder {
    /// Layers with the same name, store and namespace share each user's lock. The default is
    /// `"lock"`.
    pub fn name(mut self, name: &str) -> Self {
        self.name = name.to_owned();
        self
    }

    /// Makes the lock depend only on the user's id, even under a scope where that is not the
    /// default.
    ///
    /// It is already the default if the scope takes the id from an extension, a function or a
    /// header, including inside [`and`](Scope::and). With a cookie, a host alone, or
    /// [`or`](Scope::or), a visitor could choose a user's id and take that user's lock. Such a
    /// scope therefore has locks of its own. Call this only if authentication vouches for every id
    /// that it can find.
    pub fn by_user_id(mut self) -> Self {
        self.by_user_id = true;
        self
    }

    /// How long a request waits for the lock before it is refused as `busy`. The default is zero.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.terms.wait = wait;
        self
    }

    /// How long the user is refused as `cooling-down` after a success, or after a run that may
    /// have been one. The default is zero.
    pub fn cooldown(mut self, cooldown: Duration) -> Self {
        self.terms.retention = cooldown;
        self
    }

    limit_settings!(terms);
    http_settings!(http);

    /// Makes the layer.
    ///
    /// # Errors
    ///
    /// If a setting is out of range. The error names it.
    pub fn build(self) -> Result<LockLayer, ConfigError> {
        let Self { shared, terms, http, name, by_user_id } = self;
        http.check()?;
        terms.check()?;
        if !terms.retention.is_zero() {
            check_lifetime("cooldown", terms.retention)?;
        }
        check("name", !name.is_empty(), "must not be empty")?;
        Ok(LockLayer(Arc::new(LockInner {
            engine: Engine::new(shared, terms),
            http,
            name,
            by_user_id,
        })))
    }
}

impl fmt::Debug for LockBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
