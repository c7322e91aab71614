//! A submit that may have taken effect, as an operator or a reconciler sees it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::steps::Steps;
use crate::RecordId;
use crate::engine::{Downstream, Engine, Found, Lease, Notes, Record, State};
use crate::store::{StoreError, millis};

/// A submit that may have taken effect, from [`doubts`](crate::OnceLayer::doubts) or given to a
/// [reconciler](crate::OnceBuilder::reconcile).
///
/// A doubt that version 0.1.0 left has only its id. The path, the key and the label are a client's
/// text, so escape them wherever you show them.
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
    steps: Steps,
    pub(crate) seen: Seen,
}

/// The value as it was read, which can hold steps' values and so is never shown.
#[derive(Clone)]
pub(crate) struct Seen(pub(crate) Bytes);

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
    /// This release cannot read the record.
    Unreadable,
}

impl Doubt {
    /// With `lease`, the doubt's steps can run.
    pub(crate) fn new(record_id: RecordId, found: &Found, lease: Option<&Arc<Lease>>) -> Self {
        let (record, rest) = Record::decode(&found.value).unzip();
        let notes = rest.and_then(Notes::decode);
        let is_unreadable = notes.is_none() && rest.is_none_or(|rest| !rest.is_empty());
        let is_described = notes.is_some();
        let Notes { description, by_content, lookups, has_begun, steps, .. } =
            notes.unwrap_or_default();
        let is_pending = record.is_some_and(|record| matches!(record.state, State::Pending { .. }));
        let cause = match lookups.map_or(is_pending, |lookups| lookups.run_lapsed) {
            _ if is_unreadable => DoubtCause::Unreadable,
            true => DoubtCause::LeaseLapsed,
            false if has_begun => DoubtCause::Unfinished,
            false => DoubtCause::UnknownOutcome,
        };
        let downstream = match record.and_then(|record| record.submit()) {
            Some(submit) if by_content => Downstream::by_series(record_id, submit.series),
            // A job's id leaves its payload out, so that `run` and `run_with` share it.
            _ if description.method.is_none() => Downstream::by_payload(record_id, None),
            submit => Downstream::by_payload(record_id, submit.and_then(|submit| submit.payload)),
        };
        let started = Duration::from_millis(description.started_at_ms);
        Self {
            record_id,
            method: description.method.map(str::to_owned),
            path: description.path.map(str::to_owned),
            key: description.key.map(str::to_owned),
            label: description.label.map(str::to_owned),
            downstream_id: is_described.then(|| downstream.id()),
            started_at: SystemTime::UNIX_EPOCH.checked_add(started).filter(|_| is_described),
            cause,
            time_left: found.time_left.unwrap_or_default(),
            steps: lease
                .and_then(|lease| Steps::held(downstream, lease))
                .unwrap_or_else(|| Steps::read(downstream, steps)),
            seen: Seen(found.value.clone()),
        }
    }

    /// The record, as an `in-doubt` refusal names it.
    pub fn record_id(&self) -> RecordId {
        self.record_id
    }

    /// The request's method, such as `POST`. A job has none.
    pub fn method(&self) -> Option<&str> {
        self.method.as_deref()
    }

    /// The request's whole path, without its query. One past 4 KiB is left out.
    pub fn path(&self) -> Option<&str> {
        self.path.as_deref()
    }

    /// The client's or the job's key. A form token is never shown, nor a job's key past 4 KiB.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// What [`label`](crate::OnceBuilder::label) found.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// What [`Attempt::downstream_id`](crate::Attempt::downstream_id) gave the handler.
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

    /// How much longer the store kept the record, when it was read. Then a retry runs again.
    pub fn time_left(&self) -> Duration {
        self.time_left
    }

    /// The submit's steps. In a resumable layer's reconciler they run under its lease, so it can
    /// finish the submit, or undo it with further steps. Elsewhere they can only be read.
    pub fn steps(&self) -> Steps {
        self.steps.clone()
    }
}

/// Times are in milliseconds. Steps are given by name, without their values.
impl Serialize for Doubt {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let started_at =
            self.started_at.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        let mut doubt = serializer.serialize_struct("Doubt", 11)?;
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
        doubt.end()
    }
}

impl fmt::Debug for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

/// The stream of [`OnceLayer::doubts`](crate::OnceLayer::doubts). It ends at its first error.
#[must_use = "a stream does nothing unless it is polled"]
pub struct Doubts(BoxStream<'static, Result<Doubt, StoreError>>);

impl Doubts {
    pub(crate) fn new(engine: &Arc<Engine>) -> Self {
        let doubts = Arc::clone(engine).doubts().map_ok(|(id, found)| Doubt::new(id, &found, None));
        Self(doubts.fuse().boxed())
    }
}

impl Stream for Doubts {
    type Item = Result<Doubt, StoreError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Doubts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Doubts").finish_non_exhaustive()
    }
}
