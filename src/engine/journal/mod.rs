//! Writes a layer's newest records back to a store that has lost them.
//!
//! The journal stands between the engine and the store, above any encryption. It notes each write
//! that lands, and costs no call to the store until something is missing. What it writes back is
//! decided by [`machine::restore`].

mod entries;

use std::collections::VecDeque;
use std::error::Error;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use self::entries::{JournalEntries, JournalEntry};
use super::machine::{self, Journaled};
use crate::format::{Record, State};
use crate::store::{
    Entry, Page, Restorer, Scan, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written,
};
use crate::sync::Mutex;
use crate::{RecordId, telemetry};

/// Records that are restored at a time.
const BATCH: usize = 256;
/// Allows for other instances that restore the same record.
const MAX_TRIES: usize = 4;
/// The time allowed for one record in the background.
const PATIENCE: Duration = Duration::from_secs(5);
/// The pause after a batch in which the store took nothing.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const RETRY_FOR: Duration = Duration::from_mins(5);
/// The time between two looks at a doubt. A store must notice a loss sooner than this.
const REVIEW_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Journal {
    this: Weak<Self>,
    store: Arc<dyn Store>,
    state: Mutex<JournalState>,
}

struct JournalState {
    entries: JournalEntries,
    last_loss: Option<Instant>,
    unrestored: VecDeque<RecordId>,
    restorer: Option<AbortHandle>,
    reviewer: Option<AbortHandle>,
}

/// What has become of a doubt elsewhere.
struct DoubtChange {
    seen: Instant,
    /// `None` if the record is free or gone.
    entry: Option<JournalEntry>,
}

impl JournalState {
    fn change_in(&self, id: RecordId, found: Option<Entry>, seen: Instant) -> Option<DoubtChange> {
        let Some(Entry { value, ttl }) = found else {
            return Some(DoubtChange { seen, entry: None });
        };
        let is_same = Some(record_in(&value)?) == self.entries.get(id)?.record();
        // A run under way is in the journal of its own instance.
        let is_running = Journaled::of(&value, ttl) == Some(Journaled::Running);
        (!is_same && !is_running)
            .then(|| DoubtChange { seen, entry: JournalEntry::new(&value, seen, ttl) })
    }

    fn accept(&mut self, id: RecordId, DoubtChange { seen, entry }: DoubtChange) {
        let is_unchanged = self.entries.get(id).is_some_and(|kept| kept.written < seen);
        match entry {
            _ if !is_unchanged || self.has_loss_since(seen) => {}
            Some(entry) => self.entries.insert(id, entry),
            None => self.entries.remove(id),
        }
    }

    fn has_loss_since(&self, time: Instant) -> bool {
        self.last_loss.is_some_and(|loss| loss >= time)
    }
}

fn is_running(task: Option<&AbortHandle>) -> bool {
    task.is_some_and(|task| !task.is_finished())
}

fn record_in(value: &[u8]) -> Option<Record> {
    Record::decode(value).map(|(record, _)| record)
}

impl Journal {
    /// Gives a store that never loses records back as it is.
    pub(super) fn around(store: Arc<dyn Store>) -> Arc<dyn Store> {
        let Some(losses) = store.losses() else { return store };
        let state = JournalState {
            entries: JournalEntries::new(losses.journal_bytes()),
            last_loss: None,
            unrestored: VecDeque::new(),
            restorer: None,
            reviewer: None,
        };
        let journal =
            Arc::new_cyclic(|this| Self { this: this.clone(), store, state: state.into() });
        losses.subscribe(journal.this.clone());
        journal
    }

    fn send(&self, expected: Option<Bytes>, write: Write) -> StoreFuture<'_, Written> {
        match expected {
            None => self.store.insert(write),
            Some(expected) => self.store.swap(expected, write),
        }
    }

    async fn write(&self, expected: Option<Bytes>, write: Write) -> Result<Written, StoreError> {
        let Some(record) = record_in(&write.value) else { return self.send(expected, write).await };
        let sent = Instant::now();
        self.note_ending(&write, record, sent);
        let mut written = self.send(expected.clone(), write.clone()).await?;
        if written != Written::Applied && expected.is_some() && !write.starts_run() {
            written = Box::pin(self.keep_claim(&expected, &write, record, written)).await?;
        }
        let has_landed = match &written {
            Written::Applied => true,
            Written::Found(found) => record_in(found) == Some(record),
            Written::Absent => false,
        };
        match has_landed.then(|| self.note(expected.as_ref(), &write, record, sent)) {
            Some(Err(forgotten)) => Box::pin(self.take_back(write, forgotten)).await,
            _ => Ok(written),
        }
    }

    /// A run that frees its record or leaves a doubt lets others take over as soon as the write
    /// lands, even if the reply is lost. So its claim leaves the journal before the write is sent.
    fn note_ending(&self, write: &Write, record: Record, sent: Instant) {
        let is_deletion = write.ttl.is_zero();
        if !is_deletion && matches!(record.state, State::Pending { .. } | State::Done { .. }) {
            return;
        }
        let mut state = self.state.lock();
        let kept = state.entries.get(write.id).and_then(JournalEntry::record);
        if kept.is_some_and(|kept| kept.owner == record.owner) {
            self.replace(&mut state, write, sent);
        }
    }

    /// Notes a write that has landed. If it is a claim that the store should have refused, this
    /// gives the record that the store has forgotten.
    fn note(
        &self,
        expected: Option<&Bytes>,
        write: &Write,
        record: Record,
        sent: Instant,
    ) -> Result<(), Entry> {
        let mut state = self.state.lock();
        let kept = state.entries.get(write.id);
        if let Some(kept) = kept.filter(|_| write.starts_run()) {
            let is_forgotten = match kept.state() {
                Some(Journaled::Success) => true,
                // A claim that replaces a value follows an end of the run whose reply was lost.
                Some(Journaled::Running) => expected.is_none(),
                Some(Journaled::Doubt) | None => false,
            };
            if let Some(forgotten) = kept.to_entry().filter(|_| is_forgotten) {
                return Err(forgotten);
            }
        }
        // Other done values are no submit's outcome, such as a sweep's turn or a health check.
        let ends_submit = || {
            kept.is_some_and(|kept| !kept.is_success)
                || expected.and_then(|value| record_in(value)?.submit()).is_some()
        };
        if matches!(record.state, State::Done { .. }) && !ends_submit() {
            return Ok(());
        }
        let is_free = write.ttl.is_zero() || matches!(record.state, State::Free { .. });
        // A claim that is withdrawn after a loss says nothing of the record that was lost.
        if !is_free || kept.is_some_and(|kept| !kept.is_success && expected.is_some()) {
            self.replace(&mut state, write, sent);
        }
        Ok(())
    }

    fn replace(&self, state: &mut JournalState, write: &Write, sent: Instant) {
        let entry = JournalEntry::new(&write.value, sent, write.ttl);
        let Some(entry) = entry.filter(|_| !write.ttl.is_zero()) else {
            return state.entries.remove(write.id);
        };
        let is_doubt =
            !entry.is_success && Journaled::of(&write.value, write.ttl) == Some(Journaled::Doubt);
        state.entries.insert(write.id, entry);
        if is_doubt && !is_running(state.reviewer.as_ref()) {
            state.reviewer = Some(tokio::spawn(Self::review(self.this.clone())).abort_handle());
        }
        // The write may have gone to the server that has just been lost.
        if let Some(this) = state.has_loss_since(sent).then(|| self.this.upgrade()).flatten() {
            state.unrestored.push_front(write.id);
            if !is_running(state.restorer.as_ref()) {
                state.restorer = Some(tokio::spawn(this.restore_queue()).abort_handle());
            }
        }
    }

    /// Replaces a claim that has just landed with the record that should have stopped it.
    async fn take_back(&self, claim: Write, forgotten: Entry) -> Result<Written, StoreError> {
        let write = Write::new(claim.id, forgotten.value.clone(), forgotten.ttl);
        let written = self.store.swap(claim.value, write).await.map_err(|error| {
            StoreError::with_source(
                StoreErrorKind::Uncertain,
                "a lost record could not be restored",
                error,
            )
        })?;
        tracing::warn!(record_id = %claim.id, "the store had lost a record, which was restored");
        telemetry::count(telemetry::RECORDS_RESTORED);
        Ok(if written == Written::Applied { Written::Found(forgotten.value) } else { written })
    }

    /// An owner's write has not found its claim. If the store has lost the claim, this puts it back
    /// and writes again.
    async fn keep_claim(
        &self,
        expected: &Option<Bytes>,
        write: &Write,
        record: Record,
        written: Written,
    ) -> Result<Written, StoreError> {
        let (journaled, is_restorable) = {
            let state = self.state.lock();
            let Some(kept) = state.entries.get(write.id) else { return Ok(written) };
            let claim = kept.record().filter(|claim| claim.owner == record.owner);
            let Some(submit) = claim.and_then(|claim| claim.submit()) else { return Ok(written) };
            // A submit's record cannot vanish unless it was lost. A lock can have had another
            // holder, who left no trace, unless the store has held claims.
            let has_vanished = written == Written::Absent && !submit.retention().is_zero();
            (kept.state(), has_vanished || state.has_loss_since(kept.written))
        };
        match written {
            // The outage outlasted the lease, so the claim was restored as a doubt.
            Written::Found(found)
                if machine::is_restored_doubt(&found)
                    && matches!(record.state, State::Done { .. }) =>
            {
                self.store.swap(found, write.clone()).await
            }
            _ if journaled == Some(Journaled::Running) && is_restorable => {
                self.restore(write.id).await?;
                self.send(expected.clone(), write.clone()).await
            }
            written => Ok(written),
        }
    }

    fn kept(&self, id: RecordId) -> Option<Entry> {
        self.state.lock().entries.get(id)?.to_entry()
    }

    /// Gives whether the store needed the record.
    async fn restore(&self, id: RecordId) -> Result<bool, StoreError> {
        let mut found = None;
        for _ in 0..MAX_TRIES {
            let Some(kept) = self.kept(id) else { return Ok(false) };
            let Some(swap) = machine::restore(id, &kept, found.as_ref()) else { return Ok(false) };
            let value = swap.write.value.clone();
            found = match self.send(swap.expected, swap.write).await? {
                Written::Found(found) if machine::is_intact(&kept.value, &found) => {
                    return Ok(false);
                }
                Written::Found(_) => self.store.read(id).await?,
                Written::Absent => None,
                Written::Applied => {
                    // A lock that was released meanwhile must not come back.
                    let is_lock = record_in(&value).and_then(|record| record.submit());
                    if is_lock.is_some_and(|it| it.retention().is_zero()) && self.kept(id).is_none()
                    {
                        self.store
                            .swap(value, Write::new(id, Bytes::new(), Duration::ZERO))
                            .await?;
                    }
                    telemetry::count(telemetry::RECORDS_RESTORED);
                    return Ok(true);
                }
            };
        }
        Err(StoreError::new(StoreErrorKind::Uncertain, "the record kept changing"))
    }

    async fn restore_queue(self: Arc<Self>) {
        let (started, mut restored) = (Instant::now(), 0_usize);
        loop {
            let batch: Vec<_> = {
                let mut state = self.state.lock();
                // A task that has been replaced runs until its next await, and must take no records.
                if state.restorer.as_ref().map(AbortHandle::id) != tokio::task::try_id() {
                    return;
                }
                if state.unrestored.is_empty() {
                    (state.unrestored, state.restorer) = (VecDeque::new(), None);
                    break;
                }
                let count = state.unrestored.len().min(BATCH);
                state.unrestored.drain(..count).collect()
            };
            let results =
                join_all(batch.iter().map(|&id| timeout(PATIENCE, self.restore(id)))).await;
            let (mut failed, mut last_error) = (Vec::new(), None);
            for (&id, result) in batch.iter().zip(results) {
                match result {
                    Ok(Ok(was_needed)) => restored += usize::from(was_needed),
                    failure => {
                        failed.push(id);
                        last_error = failure.ok().and_then(Result::err).or(last_error);
                    }
                }
            }
            if !failed.is_empty() && started.elapsed() > RETRY_FOR {
                let error = last_error.as_ref().map(|error| error as &dyn Error);
                tracing::error!(error, records = failed.len(), "gave up restoring lost records");
                continue;
            }
            self.state.lock().unrestored.extend(&failed);
            if failed.len() == batch.len() {
                sleep(RETRY_PAUSE).await;
            }
        }
        if restored > 0 {
            tracing::warn!(restored, "the store had lost records, which were restored");
        }
    }

    /// Follows this layer's doubts, so that one which is settled elsewhere is not brought back.
    ///
    /// A record that has changed may also have been lost. So what one round reads counts only in
    /// the next round, and only if the store has reported no loss in between.
    async fn review(journal: Weak<Self>) {
        let mut earlier = HashMap::default();
        loop {
            sleep(REVIEW_PAUSE).await;
            let Some(journal) = journal.upgrade() else { return };
            let Some(doubts) = journal.doubts_to_review() else { return };
            let mut changes = HashMap::default();
            for id in doubts.into_iter().filter(|_| !journal.is_restoring()) {
                let asked = Instant::now();
                // A reply also shows that the store is connected, and so has reported any loss.
                let Ok(Ok(found)) = timeout(PATIENCE, journal.store.read(id)).await else {
                    continue;
                };
                let mut state = journal.state.lock();
                match earlier.remove(&id) {
                    Some(change) => state.accept(id, change),
                    None => changes.extend(state.change_in(id, found, asked).map(|it| (id, it))),
                }
            }
            earlier = changes;
        }
    }

    /// With none, the review is over.
    fn doubts_to_review(&self) -> Option<Vec<RecordId>> {
        let mut state = self.state.lock();
        let doubts =
            state.entries.ids(|entry| !entry.is_success && entry.state() == Some(Journaled::Doubt));
        state.reviewer.take_if(|_| doubts.is_empty());
        (!doubts.is_empty()).then_some(doubts)
    }
}

impl Restorer for Journal {
    fn restore_all(self: Arc<Self>) {
        let mut state = self.state.lock();
        state.last_loss = Some(Instant::now());
        state.unrestored = state.entries.ids(|_| true).into();
        // The earlier task may be on a runtime that is idle, or still uses the previous primary.
        let restorer = tokio::spawn(Arc::clone(&self).restore_queue()).abort_handle();
        if let Some(earlier) = state.restorer.replace(restorer) {
            earlier.abort();
        }
    }

    fn is_restoring(&self) -> bool {
        is_running(self.state.lock().restorer.as_ref())
    }
}

impl Store for Journal {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(self.write(None, write))
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        self.store.read(id)
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(self.write(Some(expected), write))
    }

    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        self.store.scan(scan)
    }
}
