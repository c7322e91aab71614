//! A submit that may have taken effect, as an operator or a reconciler sees it.

use std::borrow::Cow;
use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::engine::{Context, Downstream, Found};
use crate::format::{StepState, Unsettled};
use crate::store::millis;
use crate::{RecordId, Steps, digest};

const REVISION_LENGTH: usize = 6;

/// A submit that may have taken effect, from [`doubts`](crate::OnceLayer::doubts) or given to a
/// [reconciler](crate::OnceBuilder::reconcile).
///
/// The path, the key and the label are a client's text, so escape them wherever you show them. A
/// record that cannot be read, or that is in the first stored format, has only its id.
#[derive(Clone, Debug)]
pub struct Doubt {
    record_id: RecordId,
    method: Option<String>,
    path: Option<String>,
    key: Option<String>,
    label: Option<String>,
    downstream_id: Option<String>,
    started_at: Option<SystemTime>,
    cause: DoubtCause,
    time_left: Duration,
    terms: Option<RecordedTerms>,
    steps: Steps,
    seen: Seen,
}

/// The settings under which the submit ran, which may differ from those of whoever reads it.
#[derive(Clone, Debug)]
struct RecordedTerms {
    namespace: String,
    reconciler: Option<String>,
    is_resumable: bool,
    is_keyless: bool,
    retention: Duration,
    grace_left: Duration,
}

/// The value as it was read, which can hold steps' values and so is never shown.
#[derive(Clone)]
struct Seen(Bytes);

/// Why a submit is in doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DoubtCause {
    /// Its lease lapsed: the process crashed, was paused, or was cut off from the store.
    LeaseLapsed,
    /// Its run ended with an unknown outcome, such as a 500 or a panic.
    UnknownOutcome,
    /// Its run ended before its steps were finished.
    Unfinished,
    /// This process cannot read the record. It lacks the encryption key, or a newer release wrote
    /// it.
    Unreadable,
}

impl Doubt {
    /// With `context`, the doubt's steps can run.
    pub(crate) fn new(record_id: RecordId, found: &Found, context: Option<&Context>) -> Self {
        let doubt = Unsettled::decode(&found.value);
        let cause = match &doubt {
            None => DoubtCause::Unreadable,
            Some(doubt) if doubt.has_last_run_lapsed() => DoubtCause::LeaseLapsed,
            Some(Unsettled { notes: Some(notes), .. }) if notes.has_begun => DoubtCause::Unfinished,
            Some(_) => DoubtCause::UnknownOutcome,
        };
        let (submit, notes) = doubt.map_or((None, None), |doubt| (Some(doubt.submit), doubt.notes));
        let (is_described, notes) = (notes.is_some(), notes.unwrap_or_default());
        let downstream = Downstream::of_doubt(record_id, submit, &notes);
        // No step uses this id, so a lookup by it would find nothing and say "no effect".
        let has_id = is_described && !notes.resumable && !notes.has_begun;
        let terms = is_described.then(|| RecordedTerms {
            namespace: notes.namespace.to_string(),
            reconciler: notes.reconciler.as_deref().map(str::to_owned),
            is_resumable: notes.resumable,
            is_keyless: notes.by_content,
            retention: Duration::from_millis(notes.retention_ms),
            grace_left: notes.grace_left(found.idle()),
        });
        let description = notes.description;
        let started = Duration::from_millis(description.started_at_ms);
        Self {
            record_id,
            method: description.method.map(Cow::into_owned),
            path: description.path.map(Cow::into_owned),
            key: description.key.map(Cow::into_owned),
            label: description.label.map(Cow::into_owned),
            downstream_id: has_id.then(|| downstream.id()),
            started_at: SystemTime::UNIX_EPOCH.checked_add(started).filter(|_| is_described),
            cause,
            time_left: found.time_left.unwrap_or_default(),
            terms,
            steps: context
                .and_then(|context| Steps::held(downstream, context))
                .unwrap_or_else(|| Steps::read(downstream, notes.steps)),
            seen: Seen(found.value.clone()),
        }
    }

    pub(super) fn seen(&self) -> &Bytes {
        &self.seen.0
    }

    /// The record, as an `in-doubt` refusal names it.
    pub fn record_id(&self) -> RecordId {
        self.record_id
    }

    /// The request's method, such as `POST`. A job has none.
    pub fn method(&self) -> Option<&str> {
        self.method.as_deref()
    }

    /// The request's whole path, without its query. It is `None` for a path longer than 4 KiB.
    pub fn path(&self) -> Option<&str> {
        self.path.as_deref()
    }

    /// The client's or the job's key. It is `None` for a form token, and for a job's key that is
    /// longer than 4 KiB.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// What [`label`](crate::OnceBuilder::label) found.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// What [`Attempt::downstream_id`](crate::Attempt::downstream_id) gave the handler.
    ///
    /// A submit with steps has none, since each step has [its own](Steps::downstream_id).
    pub fn downstream_id(&self) -> Option<String> {
        self.downstream_id.clone()
    }

    /// When the run began, by its instance's clock. For a submit with steps, the first run.
    pub fn started_at(&self) -> Option<SystemTime> {
        self.started_at
    }

    /// Why it is in doubt.
    pub fn cause(&self) -> DoubtCause {
        self.cause
    }

    /// How long the record had left before it expires, at the time when it was read. After it
    /// expires, a retry runs again.
    pub fn time_left(&self) -> Duration {
        self.time_left
    }

    /// How much longer the run's effect could still land, when the record was read. Look the effect
    /// up only once this is zero. It follows the [`grace`](crate::OnceBuilder::grace) in the record.
    pub fn grace_left(&self) -> Option<Duration> {
        Some(self.terms.as_ref()?.grace_left)
    }

    /// How long the record will be kept once it is done.
    pub fn retention(&self) -> Option<Duration> {
        Some(self.terms.as_ref()?.retention)
    }

    /// The [`namespace`](crate::OnceBuilder::namespace) in which the submit ran.
    pub fn namespace(&self) -> Option<&str> {
        Some(&self.terms.as_ref()?.namespace)
    }

    /// The name of the only [reconciler](crate::OnceBuilder::reconcile) that may be asked about
    /// this doubt. There is none if the layer had none, or if the request [had no key](Self::is_keyless).
    pub fn reconciler(&self) -> Option<&str> {
        self.terms.as_ref()?.reconciler.as_deref()
    }

    /// Whether the submit ran under a [`resumable`](crate::OnceBuilder::resumable) layer, so that a
    /// retry can carry on with its steps.
    pub fn is_resumable(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.is_resumable)
    }

    /// Whether the request had no key or token, and was identified by its content.
    pub fn is_keyless(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.is_keyless)
    }

    /// Whether the record is known to be a job's. Settle such a doubt through [`Jobs`](crate::Jobs),
    /// and a doubt with a [`method`](Self::method) through a layer.
    pub fn is_job(&self) -> bool {
        self.terms.is_some() && self.method.is_none()
    }

    /// A short text that changes when another run begins, or when a step opens or finishes.
    ///
    /// An admin page cannot keep a `Doubt` between showing it and settling it. Put the revision in
    /// the form, and compare it with the revision of the doubt that you read when the form returns.
    ///
    /// ```
    /// # use tower_once::{BoxError, OnceLayer, RecordId, Resolution};
    /// async fn free(once: &OnceLayer, id: RecordId, shown: &str) -> Result<(), BoxError> {
    ///     let doubt = once.inspect(&id).await?.doubt.filter(|doubt| doubt.revision() == shown);
    ///     let doubt = doubt.ok_or("the record has changed, so look at it again")?;
    ///     Ok(once.resolve_doubt(&doubt, Resolution::NoEffect).await?)
    /// }
    /// ```
    pub fn revision(&self) -> String {
        let Some(doubt) = Unsettled::decode(self.seen()) else {
            return hex::encode(&digest::of_fields([&self.seen()[..]])[..REVISION_LENGTH]);
        };
        // Step values are left out, so that the revision cannot confirm a guess at one.
        let steps = doubt.notes.iter().flat_map(|notes| &notes.steps).flat_map(|step| {
            [step.name.as_bytes(), if step.state == StepState::Open { b"o" } else { b"f" }]
        });
        let run = doubt.last_run();
        hex::encode(&digest::of_fields([&run[..]].into_iter().chain(steps))[..REVISION_LENGTH])
    }

    /// The submit's steps. A resumable layer's reconciler can run steps with this, to finish the
    /// submit or to undo it. Anywhere else, the steps can only be read.
    pub fn steps(&self) -> Steps {
        self.steps.clone()
    }
}

/// Times are in milliseconds. Each step has its name, state and downstream id, but not its value.
impl Serialize for Doubt {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let started_at =
            self.started_at.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        let mut doubt = serializer.serialize_struct("Doubt", 12)?;
        doubt.serialize_field("record_id", &self.record_id)?;
        doubt.serialize_field("method", &self.method)?;
        doubt.serialize_field("path", &self.path)?;
        doubt.serialize_field("key", &self.key)?;
        doubt.serialize_field("label", &self.label)?;
        doubt.serialize_field("downstream_id", &self.downstream_id)?;
        doubt.serialize_field("started_at_ms", &started_at.map(millis))?;
        doubt.serialize_field("cause", &self.cause)?;
        doubt.serialize_field("time_left_ms", &millis(self.time_left))?;
        doubt.serialize_field("finished_steps", &self.steps.finished())?;
        doubt.serialize_field("open_step", &self.steps.open())?;
        let steps = self.steps.records().into_iter().map(|step| ShownStep {
            state: if step.state == StepState::Open { "open" } else { "finished" },
            downstream_id: self.steps.downstream_id(&step.name),
            name: step.name,
        });
        doubt.serialize_field("steps", &Vec::from_iter(steps))?;
        doubt.end()
    }
}

#[derive(serde::Serialize)]
struct ShownStep {
    name: String,
    state: &'static str,
    downstream_id: String,
}

impl fmt::Debug for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}
