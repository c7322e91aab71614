//! Handing doubts to the reconciler, for clients that never come back.

use std::collections::{BTreeMap, HashSet};
use std::error::Error;
use std::future::ready;
use std::time::Duration;

use futures_util::{FutureExt, TryStreamExt};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::doubt::Doubt;
use super::handle::Records;
use crate::engine::machine::{self, Swap};
use crate::engine::{Claimant, Detachable, FOREVER, Finish, Kind, Outer, Subject};
use crate::format::Unsettled;
use crate::store::StoreError;
use crate::{RecordId, digest, telemetry};

const LOOKUPS_AT_ONCE: usize = 16;
/// A lookup that takes longer than this goes on in the background, so that it delays no other.
const PATIENCE: Duration = Duration::from_secs(1);
const MAX_SLOW_LOOKUPS: usize = 1024;
/// A backlog must not flood the log. The rest are only counted.
const MAX_WARNINGS: u64 = 100;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

/// What one [`sweep`](crate::OnceLayer::sweep) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sweep {
    /// The doubts that it found in the namespace, whichever layer they belong to.
    pub found: u64,
    /// Those that the reconciler settled as done.
    pub done: u64,
    /// Those that it settled as having had no effect.
    pub no_effect: u64,
    /// Those for which the reconciler failed, or whose result could not be stored.
    pub failed: u64,
    /// Those still in doubt: the failed ones, those that are not yet due, and other layers'.
    pub left: u64,
    /// The remaining doubts that no reconciler will ever be called for. The log says why.
    pub need_operator: u64,
    /// The remaining doubts that have less than a tenth of their `doubt_retention` left.
    pub expiring: u64,
    /// The age of the oldest that is left, or zero.
    pub oldest: Duration,
}

/// What became of one doubt in a sweep.
enum Visit {
    Done,
    NoEffect,
    Failed,
    Left,
    /// A retry, an operator or another sweep has settled it, or is running it now.
    TakenMeanwhile,
}

/// A lookup that goes on in the background.
type SlowLookup = oneshot::Receiver<Visit>;

#[derive(Default)]
struct Tally {
    counts: Sweep,
    /// How many doubts need an operator for each reason.
    reasons: BTreeMap<&'static str, u64>,
    slow: Vec<(Doubt, SlowLookup)>,
}

impl Records {
    pub(crate) async fn sweep(&self) -> Result<Sweep, StoreError> {
        let tally = self.scan().await?;
        Ok(self.clone().conclude(tally).await)
    }

    /// The first instance to find no turn in the store takes one, and the others skip that round.
    pub(crate) async fn sweep_every(self, pause: Duration) {
        let (pause, terms) = (pause.clamp(SHORTEST_PAUSE, FOREVER), &self.engine.terms);
        let name = terms.reconciler.as_deref().unwrap_or_default().as_bytes();
        let whose =
            [b"sweep", terms.namespace.as_bytes(), name, &[(terms.kind == Kind::Job).into()]];
        let turn = RecordId::from_bytes(digest::of_fields(whose));
        loop {
            match self.scan_in_turn(turn, pause * 9 / 10).await {
                // The instance whose turn it is has the current figures.
                None => self.publish(&Sweep::default()),
                Some(Ok(tally)) if tally.slow.is_empty() => _ = self.clone().conclude(tally).await,
                Some(Ok(tally)) => drop(tokio::spawn(self.clone().conclude(tally))),
                Some(Err(error)) => {
                    let error = &error as &dyn Error;
                    tracing::error!(error, "the sweep failed; it will be tried again");
                }
            }
            sleep(pause).await;
        }
    }

    /// Holds the turn while it scans, and for `rest` afterwards. `None` if another has the turn.
    async fn scan_in_turn(
        &self,
        id: RecordId,
        rest: Duration,
    ) -> Option<Result<Tally, StoreError>> {
        let (owner, length) = (rand::random(), rest.max(self.engine.terms.limits.lease));
        let write = machine::marker(id, owner, &[], length);
        let expected = Some(write.value.clone());
        // A store that is full takes no turn, but can still be read.
        if !self.engine.try_write(Swap { expected: None, write }).await.unwrap_or(true) {
            return None;
        }
        let keep_for = async |length| {
            let write = machine::marker(id, owner, &[], length);
            // If it fails, the turn only ends sooner or later than it should.
            let _ = self.engine.try_write(Swap { expected: expected.clone(), write }).await;
        };
        let renew = async {
            loop {
                sleep(length / 3).await;
                keep_for(length).await;
            }
        };
        let scanned = tokio::select! {
            scanned = self.scan() => scanned,
            never = renew => never,
        };
        keep_for(rest).await;
        Some(scanned)
    }

    async fn scan(&self) -> Result<Tally, StoreError> {
        // A scan can give a record twice.
        let mut seen = HashSet::new();
        let doubts = self.doubts().try_filter(move |doubt| ready(seen.insert(doubt.record_id())));
        let visits = doubts.map_ok(|doubt| self.visit(doubt).map(Ok));
        let mut tally = Tally::default();
        let count = |(doubt, visit)| {
            match visit {
                Ok(visit) => tally.count(&doubt, visit),
                Err(lookup) => tally.slow.push((doubt, lookup)),
            }
            ready(Ok(()))
        };
        let scanned = visits.try_buffer_unordered(LOOKUPS_AT_ONCE).try_for_each(count).await;
        telemetry::swept(scanned.is_ok());
        scanned.map(|()| tally)
    }

    async fn visit(&self, doubt: Doubt) -> (Doubt, Result<Visit, SlowLookup>) {
        let (tasks, limits) = (&self.engine.shared.tasks, &self.engine.terms.limits);
        if self.reconciler.is_none() || tasks.is_draining() {
            return (doubt, Ok(Visit::Left));
        }
        let mut lookup = self.look_up(&doubt);
        let visit = match timeout(PATIENCE, &mut lookup).await {
            Ok(visit) => Ok(visit),
            Err(_) if tasks.detached() < MAX_SLOW_LOOKUPS.min(limits.max_detached / 2) => {
                Err(tasks.shield(lookup))
            }
            Err(_) => Ok(lookup.await),
        };
        (doubt, visit)
    }

    fn look_up(&self, doubt: &Doubt) -> Detachable<Visit> {
        let (records, id, found) = (self.clone(), doubt.record_id(), doubt.found.clone());
        Detachable::new("sweep", &self.engine.shared.tasks, |caller| async move {
            caller.trace.identified(id);
            let claimant = Claimant {
                engine: &records.engine,
                subject: Subject::new(id),
                reconciler: records.reconciler.as_deref(),
                caller: &caller,
                outer: Outer::default(),
            };
            match claimant.claim_for_sweep(found.clone()).await {
                Ok(Ok(Finish::Done)) => Visit::Done,
                Ok(Ok(Finish::Freed)) => Visit::NoEffect,
                Ok(Ok(Finish::InDoubt { .. })) => Visit::Failed,
                Ok(Ok(Finish::Overruled(_))) => Visit::Left,
                Ok(Err(Some(now))) if now == found.value || is_in_doubt(&now) => Visit::Left,
                Ok(Err(_)) => Visit::TakenMeanwhile,
                Err(error) => {
                    tracing::warn!(record_id = %id, error = &error as &dyn Error, "cannot claim a doubt");
                    Visit::Failed
                }
            }
        })
    }

    /// Waits for the slow lookups, each of which has a deadline, and reports the sweep.
    async fn conclude(self, mut tally: Tally) -> Sweep {
        for (doubt, lookup) in std::mem::take(&mut tally.slow) {
            tally.count(&doubt, lookup.await.unwrap_or(Visit::Failed));
        }
        for (reason, count) in tally.reasons {
            tracing::warn!(
                count,
                reason,
                "doubts need an operator, since no reconciler will get them"
            );
        }
        self.publish(&tally.counts);
        tally.counts
    }

    fn publish(&self, counts: &Sweep) {
        let terms = &self.engine.terms;
        let reconciler = terms.reconciler.as_deref().unwrap_or_default();
        telemetry::doubts(&terms.namespace, reconciler, counts.left, counts.oldest);
    }
}

impl Tally {
    fn count(&mut self, doubt: &Doubt, visit: Visit) {
        let counts = &mut self.counts;
        counts.found += 1;
        telemetry::count(telemetry::DOUBTS_FOUND);
        match visit {
            Visit::Done => return counts.done += 1,
            Visit::NoEffect => return counts.no_effect += 1,
            Visit::TakenMeanwhile => return,
            Visit::Failed => counts.failed += 1,
            Visit::Left => {}
        }
        counts.left += 1;

        if let Some(reason) = why_no_reconciler(doubt.record.as_ref()) {
            counts.need_operator += 1;
            *self.reasons.entry(reason).or_default() += 1;
        }
        let Some(record) = &doubt.record else { return };
        let age = doubt.started_at().and_then(|start| start.elapsed().ok());
        counts.oldest = counts.oldest.max(age.unwrap_or_default().max(doubt.found.idle()));

        if doubt.time_left() < Duration::from_millis(record.doubt_retention_ms() / 10) {
            counts.expiring += 1;
            if counts.expiring <= MAX_WARNINGS {
                tracing::warn!(
                    record_id = %doubt.record_id(),
                    seconds_left = doubt.time_left().as_secs(),
                    path = ?doubt.path(),
                    label = ?doubt.label(),
                    "a doubt is about to expire, and then a retry would run again: resolve it"
                );
            }
        }
    }
}

fn is_in_doubt(value: &[u8]) -> bool {
    Unsettled::decode(value).is_some_and(|record| !record.is_pending)
}

fn why_no_reconciler(doubt: Option<&Unsettled>) -> Option<&'static str> {
    Some(match doubt.map(|doubt| &doubt.notes) {
        None => "this instance cannot read them: it lacks their encryption key, or is too old",
        Some(None) => "their records do not describe the request",
        Some(Some(notes)) if notes.by_content => "their requests had no idempotency key",
        Some(Some(notes)) if notes.reconciler.is_some() => return None,
        Some(Some(_)) => "their layer had no reconciler when they ran",
    })
}
