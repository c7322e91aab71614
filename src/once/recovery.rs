//! The settings by which doubt settles itself.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::Response;
use http::request::Parts;

use super::options::Options;
use super::{Identity, OnStoreError, OnceBuilder, Resolution};
use crate::engine::{Description, Kind, Reconciler, Terms, check_lifetime};
use crate::response::stored::{Draft, Keep};
use crate::store::millis;
use crate::{BoxError, ConfigError, Doubt, OnDoubt};

const DOUBT_RETENTION: Duration = Duration::from_hours(30 * 24);
const MAX_LABEL: usize = 256;
/// A longer path or key is left out of the description, since a part of one would mislead.
const MAX_TEXT: usize = 4096;

type Label = dyn Fn(&Parts) -> Option<String> + Send + Sync;
/// What is kept of a response is known only once the builder is done.
type MakeReconciler = dyn Fn(Keep) -> Arc<Reconciler> + Send + Sync;

#[derive(Clone)]
pub(super) struct Recovery {
    reconciler: Option<(String, Arc<MakeReconciler>)>,
    label: Option<Arc<Label>>,
    grace: Duration,
    doubt_retention: Option<Duration>,
    pub(super) is_retention_set: bool,
    pub(super) resumable: bool,
    max_steps: usize,
    max_step_values: usize,
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            reconciler: None,
            label: None,
            grace: Duration::from_secs(30),
            doubt_retention: None,
            is_retention_set: false,
            resumable: false,
            max_steps: 64,
            max_step_values: 64 << 10,
        }
    }
}

impl<S> OnceBuilder<S> {
    /// Says how to look an effect up, so that a doubt settles itself: on the client's retry, or in
    /// a [`sweep`](crate::OnceLayer::sweep).
    ///
    /// An error means "cannot tell", and the doubt stays. Return one for a route that you do not
    /// know, since finding no charge says nothing of a refund. A doubt goes only to the reconciler
    /// whose `name` its claim holds, and [`to_builder`](crate::OnceLayer::to_builder) drops it.
    ///
    /// `Done` is believed at once, and `NoEffect` only from a call that began after the
    /// [`grace`](Self::grace). A run is then dropped when its lease lapses. A request known only
    /// by its content is never reconciled.
    ///
    /// ```
    /// # use tower_once::{BoxError, Doubt, OnceBuilder, Resolution};
    /// # async fn find_charge(_: &str) -> Result<Option<String>, BoxError> { Ok(None) }
    /// # fn set_up(builder: OnceBuilder) -> OnceBuilder {
    /// builder.reconcile("charges", |doubt: Doubt| async move {
    ///     let (Some("/charges"), Some(id)) = (doubt.path(), doubt.downstream_id()) else {
    ///         return Err("not a charge".into());
    ///     };
    ///     Ok(match find_charge(&id).await? {
    ///         Some(receipt) => Resolution::Done(http::Response::new(receipt.into())),
    ///         None => Resolution::NoEffect,
    ///     })
    /// })
    /// # }
    /// ```
    pub fn reconcile<F>(
        mut self,
        name: &str,
        find: impl Fn(Doubt) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Resolution, BoxError>> + Send + 'static,
    {
        let find = Arc::new(find);
        let make = move |keep| -> Arc<Reconciler> {
            let find = Arc::clone(&find);
            Arc::new(move |found, lease| {
                let finding = find(Doubt::new(lease.id, &found, Some(&lease)));
                Box::pin(async move { Ok(answer(finding.await?, keep)) })
            })
        };
        self.options.recovery.reconciler = Some((name.to_owned(), Arc::new(make)));
        self
    }

    /// How long an effect can still land after its run has ended or its lease has lapsed. The
    /// default is 30 s.
    ///
    /// An effect that lands later than this, as from a process that was paused for so long, can
    /// happen twice, unless the other service knows its id again.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.options.recovery.grace = grace;
        self
    }

    /// How long an unsettled record is kept. Then a retry runs again. The default is 30 days, or
    /// [`retention`](Self::retention) if that is set, and `window` for a request with no key.
    pub fn doubt_retention(mut self, retention: Duration) -> Self {
        self.options.recovery.doubt_retention = Some(retention);
        self
    }

    /// Finds what an operator should see beside a doubt, such as a customer number. It is cut at
    /// 256 bytes and stored with the claim, so keep secrets out of it.
    pub fn label(
        mut self,
        find: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.options.recovery.label = Some(Arc::new(find));
        self
    }

    /// Says that every effect of the handler is inside one of its [`Steps`](crate::Steps), so that
    /// a retry may run it again and carry on where it stopped.
    ///
    /// Each request then needs a key or a token. Put the layer around such routes alone;
    /// [`to_builder`](crate::OnceLayer::to_builder) drops this setting.
    pub fn resumable(mut self) -> Self {
        self.options.recovery.resumable = true;
        self
    }

    /// How many steps a submit may have. The default is 64.
    pub fn max_steps(mut self, steps: usize) -> Self {
        self.options.recovery.max_steps = steps;
        self
    }

    /// How many bytes of JSON the values of a submit's steps may take together. A value past that
    /// is not stored, and a later run stops at its step. The default is 64 KiB.
    pub fn max_step_values(mut self, bytes: usize) -> Self {
        self.options.recovery.max_step_values = bytes;
        self
    }
}

/// `None` for no effect. A body past `max_response_body` leaves the status alone.
pub(super) fn answer(
    resolution: Resolution<Response<Bytes>>,
    keep: Keep,
) -> Option<crate::engine::Answer> {
    let Resolution::Done(response) = resolution else { return None };
    let (head, body) = response.into_parts();
    Some(Draft::new(&head, keep, body.len() as u64).whole(&body, None))
}

pub(super) fn describe<'a>(
    method: Option<&'a str>,
    path: Option<&'a str>,
    key: Option<&'a str>,
    label: Option<&'a str>,
) -> Description<'a> {
    let whole = |text: Option<&'a str>| text.filter(|text| text.len() <= MAX_TEXT);
    Description {
        method: method.map(|method| &method[..method.floor_char_boundary(MAX_LABEL)]),
        path: whole(path),
        key: whole(key),
        label: label.map(|label| &label[..label.floor_char_boundary(MAX_LABEL)]),
        started_at_ms: SystemTime::UNIX_EPOCH.elapsed().map_or(0, millis),
    }
}

impl Recovery {
    /// Without what is true only of the routes that it was set for.
    pub(super) fn for_another_route(&self) -> Self {
        Self { reconciler: None, resumable: false, ..self.clone() }
    }

    pub(super) fn label(&self, head: &Parts) -> Option<String> {
        self.label.as_ref()?(head)
    }

    pub(super) fn reconciler(&self, keep: Keep) -> Option<Arc<Reconciler>> {
        self.reconciler.as_ref().map(|(_, make)| make(keep))
    }

    /// Adds these settings to `terms`.
    pub(super) fn apply(&self, terms: Terms) -> Terms {
        let by_content = terms.kind == Kind::Content;
        let default =
            if by_content || self.is_retention_set { terms.retention } else { DOUBT_RETENTION };
        Terms {
            reconciler: self
                .reconciler
                .as_ref()
                .filter(|_| !by_content)
                .map(|(name, _)| name.clone()),
            grace: self.grace,
            doubt_retention: self.doubt_retention.unwrap_or(default),
            resumable: self.resumable && !by_content,
            max_steps: self.max_steps,
            max_step_values: self.max_step_values,
            ..terms
        }
    }
}

impl Options {
    pub(super) fn check_recovery(&self) -> Result<(), ConfigError> {
        let (recovery, terms) = (&self.recovery, self.terms(Kind::Key));
        check_lifetime("grace", terms.grace)?;
        check_lifetime("doubt_retention", terms.doubt_retention)?;
        let (reconciles, resumes) = (terms.reconciler.is_some(), recovery.resumable);
        let setting = if resumes { "resumable" } else { "reconcile" };
        let bad_name =
            terms.reconciler.as_ref().is_some_and(|name| !(1..=MAX_LABEL).contains(&name.len()));
        let (setting, problem) = match () {
            () if !reconciles && !resumes => return Ok(()),
            () if bad_name => ("reconcile", "needs a name of 1 to 256 bytes"),
            () if self.transactional => (setting, "does not combine with `transactional`"),
            () if self.on_doubt == OnDoubt::Rerun => {
                (setting, "does not combine with `OnDoubt::Rerun`")
            }
            () if self.identity == Identity::Content => (setting, "needs a key or a token"),
            () if resumes && self.on_store_error == OnStoreError::Bypass => {
                (setting, "does not combine with `OnStoreError::Bypass`")
            }
            () if resumes && recovery.max_steps == 0 => ("max_steps", "must not be zero"),
            () if terms.doubt_retention <= terms.grace => {
                ("doubt_retention", "must be above `grace`")
            }
            () => return Ok(()),
        };
        Err(ConfigError::new(setting, problem))
    }
}
