//! A submit that may have taken effect, as an operator or a reconciler sees it.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::engine::{Context, Downstream, Found};
use crate::format::{Notes, StepState, Unsettled};
use crate::store::millis;
use crate::{RecordId, Steps, digest};

const REVISION_LENGTH: usize = 6;

/// A submit that may have taken effect, from [`doubts`](crate::OnceLayer::doubts) or given to a
/// [reconciler](crate::OnceBuilder::reconcile).
///
/// The path, the key and the label are a client's text, so escape them wherever you show them. A
/// record that cannot be read, or that is in the first stored format, has only its id.
#[derive(Clone)]
pub struct Doubt {
    record_id: RecordId,
    /// The record as it was read.
    pub(super) found: Found,
    /// `None` if it cannot be read.
    pub(super) record: Option<Unsettled>,
    downstream: Downstream,
    steps: Steps,
}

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
        let (record, none) = (Unsettled::decode(&found.value), Notes::default());
        let notes = record.as_ref().and_then(|record| record.notes.as_ref()).unwrap_or(&none);
        let submit = record.as_ref().map(|record| record.submit);
        let downstream = Downstream::of_doubt(record_id, submit, notes);
        let steps = context
            .and_then(|context| Steps::held(downstream, context))
            .unwrap_or_else(|| Steps::read(downstream, notes.steps.clone()));
        Self { record_id, found: found.clone(), record, downstream, steps }
    }

    /// They hold the settings under which the submit ran, which may differ from the reader's.
    pub(super) fn notes(&self) -> Option<&Notes<'static>> {
        self.record.as_ref()?.notes.as_ref()
    }

    /// The record, as an `in-doubt` refusal names it.
    pub fn record_id(&self) -> RecordId {
        self.record_id
    }

    /// The request's method, such as `POST`. A job has none.
    pub fn method(&self) -> Option<&str> {
        self.notes()?.description.method.as_deref()
    }

    /// The request's whole path, without its query. It is `None` for a path longer than 4 KiB.
    pub fn path(&self) -> Option<&str> {
        self.notes()?.description.path.as_deref()
    }

    /// The client's or the job's key. It is `None` for a form token, and for a job's key that is
    /// longer than 4 KiB.
    pub fn key(&self) -> Option<&str> {
        self.notes()?.description.key.as_deref()
    }

    /// What [`label`](crate::OnceBuilder::label) found.
    pub fn label(&self) -> Option<&str> {
        self.notes()?.description.label.as_deref()
    }

    /// What [`Attempt::downstream_id`](crate::Attempt::downstream_id) gave the handler.
    ///
    /// A submit with steps has none, since each step has [its own](Steps::downstream_id).
    pub fn downstream_id(&self) -> Option<String> {
        // No step uses this id, so a lookup by it would find nothing and say "no effect".
        self.notes().filter(|notes| !notes.resumable && !notes.has_begun)?;
        Some(self.downstream.id())
    }

    /// When the run began, by its instance's clock. For a submit with steps, the first run.
    pub fn started_at(&self) -> Option<SystemTime> {
        let since_1970 = Duration::from_millis(self.notes()?.description.started_at_ms);
        SystemTime::UNIX_EPOCH.checked_add(since_1970)
    }

    /// Why it is in doubt.
    pub fn cause(&self) -> DoubtCause {
        match &self.record {
            None => DoubtCause::Unreadable,
            Some(record) if record.has_last_run_lapsed() => DoubtCause::LeaseLapsed,
            Some(Unsettled { notes: Some(notes), .. }) if notes.has_begun => DoubtCause::Unfinished,
            Some(_) => DoubtCause::UnknownOutcome,
        }
    }

    /// How long the record had left before it expires, at the time when it was read. After it
    /// expires, a retry runs again.
    pub fn time_left(&self) -> Duration {
        self.found.time_left.unwrap_or_default()
    }

    /// How much longer the run's effect could still land, when the record was read. Look the effect
    /// up only once this is zero. It follows the [`grace`](crate::OnceBuilder::grace) in the record.
    pub fn grace_left(&self) -> Option<Duration> {
        Some(self.notes()?.grace_left(self.found.idle()))
    }

    /// How long the record will be kept once it is done.
    pub fn retention(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.notes()?.retention_ms))
    }

    /// The [`namespace`](crate::OnceBuilder::namespace) in which the submit ran.
    pub fn namespace(&self) -> Option<&str> {
        Some(&self.notes()?.namespace)
    }

    /// The name of the only [reconciler](crate::OnceBuilder::reconcile) that may be asked about
    /// this doubt. There is none if the layer had none, or if the request [had no key](Self::is_keyless).
    pub fn reconciler(&self) -> Option<&str> {
        self.notes()?.reconciler.as_deref()
    }

    /// Whether the submit ran under a [`resumable`](crate::OnceBuilder::resumable) layer, so that a
    /// retry can carry on with its steps.
    pub fn is_resumable(&self) -> bool {
        self.notes().is_some_and(|notes| notes.resumable)
    }

    /// Whether the request had no key or token, and was identified by its content.
    pub fn is_keyless(&self) -> bool {
        self.notes().is_some_and(|notes| notes.by_content)
    }

    /// Whether the record is known to be a job's. Settle such a doubt through [`Jobs`](crate::Jobs),
    /// and a doubt with a [`method`](Self::method) through a layer.
    pub fn is_job(&self) -> bool {
        self.notes().is_some_and(|notes| notes.description.is_job())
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
        let Some(doubt) = &self.record else {
            return hex::encode(&digest::of_fields([&self.found.value[..]])[..REVISION_LENGTH]);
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
            self.started_at().and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        let mut doubt = serializer.serialize_struct("Doubt", 12)?;
        doubt.serialize_field("record_id", &self.record_id)?;
        doubt.serialize_field("method", &self.method())?;
        doubt.serialize_field("path", &self.path())?;
        doubt.serialize_field("key", &self.key())?;
        doubt.serialize_field("label", &self.label())?;
        doubt.serialize_field("downstream_id", &self.downstream_id())?;
        doubt.serialize_field("started_at_ms", &started_at.map(millis))?;
        doubt.serialize_field("cause", &self.cause())?;
        doubt.serialize_field("time_left_ms", &millis(self.time_left()))?;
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

/// Leaves the steps' values out, since this may be logged.
impl fmt::Debug for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Doubt")
            .field("record_id", &self.record_id)
            .field("description", &self.notes().map(|notes| &notes.description))
            .field("cause", &self.cause())
            .field("time_left", &self.time_left())
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
