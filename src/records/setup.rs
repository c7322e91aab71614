//! The settings that a layer and `Jobs` have in common, and the engines that they make.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::doubt::Doubt;
use super::handle::Records;
use super::resolution::{IntoAnswer, Resolution, finding};
use crate::BoxError;
use crate::engine::{
    ConfigError, Engine, Finding, Kind, Limits, Mode, OnDoubt, Reconciler, Shared, Terms, check,
    check_lifetime,
};
use crate::response::stored::Keep;
use crate::store::Store;
#[cfg(feature = "encryption")]
use crate::store::encrypted::{EncryptedStore, Keyring};

const DOUBT_RETENTION: Duration = Duration::from_hours(30 * 24);
/// Outlasts the retries of usual clients, which would otherwise run a keyless request again.
const KEYLESS_DOUBT_RETENTION: Duration = Duration::from_mins(2);
const MAX_RECONCILER_NAME: usize = 256;

/// What is kept of a response is known only once the builder is done.
type FindEffect =
    dyn Fn(Doubt, Keep) -> BoxFuture<'static, Result<Finding, BoxError>> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Setup {
    /// As the user gave it, so that a second keyring replaces the first and does not wrap it.
    store: Arc<dyn Store>,
    pub(crate) shared: Arc<Shared>,
    #[cfg(feature = "encryption")]
    pub(crate) keyring: Option<Keyring>,
    pub(crate) namespace: String,
    pub(crate) limits: Limits,
    pub(crate) retention: Duration,
    pub(crate) wait: Option<Duration>,
    pub(crate) on_doubt: OnDoubt,
    /// The two modes that were asked for. Both together are an error.
    pub(crate) is_transactional: bool,
    pub(crate) is_resumable: bool,
    reconciler: Option<(String, Arc<FindEffect>)>,
    pub(crate) grace: Duration,
    pub(crate) lookup_timeout: Option<Duration>,
    pub(crate) doubt_retention: Option<Duration>,
    pub(crate) max_steps: usize,
    pub(crate) max_step_values: usize,
    /// The largest response body or job's value that is stored.
    pub(crate) max_answer: usize,
}

impl Setup {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        let defaults =
            Terms::new(Kind::Key, Duration::from_hours(24), Duration::ZERO, Limits::default());
        Self {
            shared: Shared::new(Arc::clone(&store)),
            store,
            #[cfg(feature = "encryption")]
            keyring: None,
            namespace: defaults.namespace,
            limits: defaults.limits,
            retention: defaults.retention,
            wait: None,
            on_doubt: defaults.on_doubt,
            is_transactional: false,
            is_resumable: false,
            reconciler: None,
            grace: Duration::from_secs(30),
            lookup_timeout: None,
            doubt_retention: None,
            max_steps: defaults.max_steps,
            max_step_values: defaults.max_step_values,
            max_answer: 1 << 20,
        }
    }

    /// Without what is true only of the routes that it was set for.
    pub(crate) fn for_another_route(&self) -> Self {
        Self { reconciler: None, is_resumable: false, ..self.clone() }
    }

    #[cfg(feature = "encryption")]
    pub(crate) fn encrypt(&mut self, keyring: Keyring) {
        let store = EncryptedStore::new(Arc::clone(&self.store), keyring.clone());
        self.shared = Shared::with_tasks(Arc::new(store), Arc::clone(&self.shared.tasks));
        self.keyring = Some(keyring);
    }

    pub(crate) fn reconcile<T: IntoAnswer, F>(
        &mut self,
        name: &str,
        find: impl Fn(Doubt) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<Resolution<T>, BoxError>> + Send + 'static,
    {
        let find: Arc<FindEffect> = Arc::new(move |doubt, keep| {
            let resolution = find(doubt);
            Box::pin(async move { Ok(finding(resolution.await?, keep, usize::MAX)?) })
        });
        self.reconciler = Some((name.to_owned(), find));
    }

    /// The setting by which a doubt settles itself, if there is one.
    pub(crate) fn recovery_setting(&self) -> Option<&'static str> {
        if self.is_resumable {
            Some("resumable")
        } else {
            self.reconciler.as_ref().map(|_| "reconcile")
        }
    }

    /// `retention` and `wait` are those of this kind of record, unless `wait` was set.
    pub(crate) fn terms(&self, kind: Kind, retention: Duration, wait: Duration) -> Terms {
        // With no key, a retry cannot be told from a new request, so nothing is resumed or looked up.
        let has_key = kind != Kind::Content;
        let mode = match (self.is_transactional, self.is_resumable && has_key) {
            (true, _) => Mode::Transactional,
            (false, true) => Mode::Steps,
            (false, false) => Mode::Plain,
        };
        let least = if has_key { DOUBT_RETENTION } else { KEYLESS_DOUBT_RETENTION };
        Terms {
            kind,
            mode,
            retention,
            wait: self.wait.unwrap_or(wait),
            on_doubt: self.on_doubt,
            limits: self.limits,
            namespace: self.namespace.clone(),
            doubt_retention: self.doubt_retention.unwrap_or(retention.max(least)),
            grace: self.grace,
            reconciler: self.reconciler.as_ref().filter(|_| has_key).map(|(name, _)| name.clone()),
            lookup_timeout: self.lookup_timeout.unwrap_or(self.grace),
            max_steps: self.max_steps,
            max_step_values: self.max_step_values,
        }
    }

    /// Checks the settings, and makes the handle for records of `kind`, which has a key.
    pub(crate) fn records(&self, kind: Kind, keep: Keep) -> Result<Records, ConfigError> {
        let terms = self.terms(kind, self.retention, Duration::ZERO);
        terms.check()?;
        check_lifetime("retention", terms.retention)?;
        check_lifetime("grace", terms.grace)?;
        check_lifetime("lookup_timeout", terms.lookup_timeout)?;
        check_lifetime("doubt_retention", terms.doubt_retention)?;
        let has_transactions = !self.is_transactional || self.store.transactions().is_some();
        let problem = "needs a `MySqlStore`, `PostgresStore` or `SqliteStore`";
        check("transactional", has_transactions, problem)?;
        if let Some(setting) = self.recovery_setting() {
            let is_name = |name: &String| (1..=MAX_RECONCILER_NAME).contains(&name.len());
            let has_name = terms.reconciler.iter().all(is_name);
            check("reconcile", has_name, "needs a name of 1 to 256 bytes")?;
            check(setting, !self.is_transactional, "does not combine with `transactional`")?;
            let refuses = self.on_doubt == OnDoubt::Refuse;
            check(setting, refuses, "does not combine with `OnDoubt::Rerun`")?;
            check("max_steps", !self.is_resumable || self.max_steps > 0, "must not be zero")?;
            check("doubt_retention", terms.doubt_retention > terms.grace, "must be above `grace`")?;
        }

        let reconciler = self.reconciler.clone().map(|(_, find)| -> Arc<Reconciler> {
            Arc::new(move |found, context| {
                find(Doubt::new(context.lease.id, &found, Some(&context)), keep)
            })
        });
        let engine = Engine::new(Arc::clone(&self.shared), terms);
        Ok(Records { engine, reconciler, keep, max_answer: self.max_answer })
    }
}

/// The builder methods that mean the same for a layer and for jobs, for a builder with a [`Setup`]
/// at this path.
macro_rules! record_settings {
    ($($setup:ident).+) => {
        /// Keeps records for 1,000 years. Use it with a SQL store, whose records are on disk.
        pub fn retain_forever(self) -> Self {
            self.retention($crate::engine::FOREVER)
        }

        /// What a retry gets after a run that may have taken effect. The default is
        /// [`OnDoubt::Refuse`](crate::OnDoubt::Refuse).
        pub fn on_doubt(mut self, on_doubt: $crate::OnDoubt) -> Self {
            self.$($setup).+.on_doubt = on_doubt;
            self
        }

        /// How long an effect can still land after its run has ended or its lease has lapsed. The
        /// default is 30 seconds.
        ///
        /// An effect that lands later than this, as from a process that was paused for so long, can
        /// happen twice, unless the other service recognises its id.
        pub fn grace(mut self, grace: std::time::Duration) -> Self {
            self.$($setup).+.grace = grace;
            self
        }

        /// How long one call of the reconciler may take before it counts as "cannot tell". A
        /// reconciler that runs steps gets this time for each step. The default is the
        /// [`grace`](Self::grace).
        pub fn lookup_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.$($setup).+.lookup_timeout = Some(timeout);
            self
        }

        /// How long a doubt is kept. After that, a retry runs again.
        ///
        /// The default is 30 days, or [`retention`](Self::retention) if that is longer. For a
        /// request with no key it is two minutes, or the [`window`](crate::OnceBuilder::window) if
        /// that is longer.
        pub fn doubt_retention(mut self, retention: std::time::Duration) -> Self {
            self.$($setup).+.doubt_retention = Some(retention);
            self
        }

        /// How many steps a submit may have. The default is 64.
        pub fn max_steps(mut self, steps: usize) -> Self {
            self.$($setup).+.max_steps = steps;
            self
        }

        /// How many bytes of JSON the values of a submit's steps may take together. A value that
        /// exceeds the limit is not stored, and a later run stops in doubt at that step. The
        /// default is 64 KiB.
        pub fn max_step_values(mut self, bytes: usize) -> Self {
            self.$($setup).+.max_step_values = bytes;
            self
        }

        /// Encrypts responses, jobs' values, steps, descriptions and payload digests before they
        /// reach the store.
        ///
        /// Needs the feature `encryption`.
        ///
        /// Records from before encryption still replay. An instance that cannot decrypt a record
        /// answers `in-doubt`, and does not run the handler.
        /// [`to_builder`](crate::OnceLayer::to_builder) carries the keyring over, and a second call
        /// replaces it.
        ///
        /// ```
        /// # use tower_once::{Keyring, OnceBuilder};
        /// # fn set_up(builder: OnceBuilder, key: [u8; 32]) -> OnceBuilder {
        /// builder.encrypt(Keyring::new(key))
        /// # }
        /// ```
        #[cfg(feature = "encryption")]
        pub fn encrypt(mut self, keyring: $crate::Keyring) -> Self {
            self.$($setup).+.encrypt(keyring);
            self
        }
    };
}

pub(crate) use record_settings;
