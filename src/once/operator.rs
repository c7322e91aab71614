//! What an operator can do about a record.

use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};

use super::{OnceLayer, recovery};
use crate::engine::Kind;
use crate::recovery::Sweeper;
use crate::response::stored::Stored;
use crate::store::StoreError;
use crate::{Doubt, Doubts, RecordId, RecordState, ResolveError, Sweep};

/// A record as [`OnceLayer::inspect`] found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// Where it is in its life.
    pub state: RecordState,
    /// How much longer the store keeps it.
    pub time_left: Duration,
    /// The status of the response, if it is done.
    pub status: Option<StatusCode>,
}

/// What an operator or a reconciler found out about a run in doubt.
#[derive(Debug)]
#[non_exhaustive]
pub enum Resolution<T = Response<Bytes>> {
    /// It had no effect, so the next retry runs. With steps, this speaks of the open one alone.
    NoEffect,
    /// It took effect, and retries get this response or value.
    Done(T),
}

impl OnceLayer {
    /// Looks at a record, such as one that an `in-doubt` refusal names.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn inspect(&self, id: &RecordId) -> Result<Inspection, StoreError> {
        let seen = self.0.engine(Kind::Key).inspect(*id, is_readable).await?;
        let status = Stored::decode(&seen.answer).map(|stored| stored.status);
        Ok(Inspection { state: seen.state, time_left: seen.time_left, status })
    }

    /// Settles a record that is in doubt, whichever run left it so and however recently. Prefer
    /// [`resolve_doubt`](Self::resolve_doubt), which checks both.
    ///
    /// # Errors
    ///
    /// If the record is not in doubt, the response is past `max_response_body`, or the store fails.
    pub async fn resolve(&self, id: &RecordId, resolution: Resolution) -> Result<(), ResolveError> {
        self.settle(id, None, resolution).await
    }

    /// Lists the doubts of this layer's namespace, those of a crash included, in no order. Doubts
    /// that version 0.1.0 left do not say whose they are, and are listed in every namespace.
    ///
    /// It reads the whole store, a page at a time, and may give a doubt twice. A store with no
    /// [`scan`](crate::store::Store::scan) gives an error of the kind `Unsupported`.
    ///
    /// ```
    /// # async fn list(once: tower_once::OnceLayer) -> Result<(), tower_once::BoxError> {
    /// use futures_util::TryStreamExt;
    ///
    /// let mut doubts = once.doubts();
    /// while let Some(doubt) = doubts.try_next().await? {
    ///     println!("{}", serde_json::to_string(&doubt)?);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn doubts(&self) -> Doubts {
        Doubts::new(self.0.engine(Kind::Key))
    }

    /// Settles a doubt, provided that the finding is about the run that the record now holds.
    ///
    /// # Errors
    ///
    /// As [`resolve`](Self::resolve). Also if another run has begun since `doubt` was read, and for
    /// `NoEffect` within the [`grace`](crate::OnceBuilder::grace) or if the record cannot be read here.
    pub async fn resolve_doubt(
        &self,
        doubt: &Doubt,
        resolution: Resolution,
    ) -> Result<(), ResolveError> {
        self.settle(&doubt.record_id(), Some(&doubt.seen.0), resolution).await
    }

    /// Goes through the namespace's doubts once, and hands this layer's to its reconciler, 16 at a
    /// time. It also warns of doubts that are about to expire, and sets the metrics for doubts.
    ///
    /// # Errors
    ///
    /// If the store cannot be read to its end. What was settled until then stays settled.
    pub async fn sweep(&self) -> Result<Sweep, StoreError> {
        self.sweeper(false).sweep().await
    }

    /// Sweeps for ever, with this pause in between. Spawn it on every instance: they take turns.
    ///
    /// ```
    /// # fn start(once: tower_once::OnceLayer) {
    /// tokio::spawn(once.sweep_every(std::time::Duration::from_secs(60)));
    /// # }
    /// ```
    pub fn sweep_every(&self, pause: Duration) -> impl Future<Output = ()> + Send + use<> {
        self.sweeper(false).sweep_every(pause)
    }

    pub(super) fn sweeper(&self, is_for_jobs: bool) -> Sweeper {
        let engine = std::sync::Arc::clone(self.0.engine(Kind::Key));
        Sweeper { engine, reconciler: self.0.reconciler.clone(), is_for_jobs }
    }

    async fn settle(
        &self,
        id: &RecordId,
        seen: Option<&[u8]>,
        resolution: Resolution,
    ) -> Result<(), ResolveError> {
        let options = &self.0.options;
        if matches!(&resolution, Resolution::Done(done) if done.body().len() > options.max_response_body)
        {
            return Err(ResolveError::TooLarge);
        }
        let answer = recovery::answer(resolution, options.keep());
        self.0.engine(Kind::Key).resolve(*id, seen, answer, is_readable).await
    }
}

fn is_readable(answer: &Bytes) -> bool {
    Stored::decode(answer).is_some()
}
