//! What the runs of a layer share: its terms, and the way to its store.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::admission::Admission;
use super::journal::Journal;
use super::machine::{Found, Swap, heartbeat_id, marker};
use super::tasks::Tasks;
use super::terms::Terms;
use super::waiting::Queues;
use crate::RecordId;
use crate::deadline::Deadline;
use crate::format::Record;
use crate::store::transaction::Transactor;
use crate::store::{Page, Role, Scan, Store, StoreError, StoreErrorKind, Written};
use crate::telemetry::{self, StoreTimer};

const COOKIE_READS: usize = 25;
const BETWEEN_COOKIE_READS: Duration = Duration::from_millis(20);
const WITHDRAWALS_AT_ONCE: usize = 16;
/// The large responses that can wait for a slow store. Others are stored as their status alone.
pub(super) const RETRIED_BYTES: u32 = 256 << 20;

/// A store and the work in progress on it, shared by a layer and those built from it.
pub(crate) struct Shared {
    store: Arc<dyn Store>,
    pub(super) transactor: Option<Arc<dyn Transactor>>,
    /// Present with the transactor.
    pub(super) admission: Option<Admission>,
    pub(crate) tasks: Arc<Tasks>,
    pub(super) queues: Queues,
    pub(super) withdrawals: Semaphore,
    pub(super) retried: Semaphore,
}

impl Shared {
    pub(crate) fn new(store: Arc<dyn Store>) -> Arc<Self> {
        Self::with_tasks(store, Arc::default())
    }

    /// The same tasks mean the same `drain`.
    pub(crate) fn with_tasks(store: Arc<dyn Store>, tasks: Arc<Tasks>) -> Arc<Self> {
        telemetry::register();
        let transactor = store.transactions().map(|transactions| transactions.0);
        Arc::new(Self {
            admission: transactor.as_deref().map(Admission::new),
            transactor,
            store: Journal::around(store),
            tasks,
            queues: Queues::default(),
            withdrawals: Semaphore::new(WITHDRAWALS_AT_ONCE),
            retried: Semaphore::new(RETRIED_BYTES as usize),
        })
    }

    /// Whether the store's transactions have connections of type `C`.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub(crate) fn is_on<C: 'static>(&self) -> bool {
        let wanted = std::any::TypeId::of::<C>();
        self.transactor.as_ref().is_some_and(|transactor| transactor.connection_type() == wanted)
    }
}

/// Claims records of one kind, on one set of terms.
pub(crate) struct Engine {
    pub(crate) shared: Arc<Shared>,
    pub(crate) terms: Terms,
}

impl Engine {
    pub(crate) fn new(shared: Arc<Shared>, terms: Terms) -> Arc<Self> {
        Arc::new(Self { shared, terms })
    }

    /// Refuses new work while there is too much in the background.
    pub(crate) fn check_backlog(&self) -> Result<(), StoreError> {
        if self.shared.tasks.detached() < self.terms.limits.max_detached {
            return Ok(());
        }
        let message = "the background work has reached `max_detached`";
        Err(StoreError::new(StoreErrorKind::Refused, message))
    }

    /// Whether a claim could be made now. It claims a random record and deletes it, and if the
    /// deletion is lost, that record expires within seconds.
    pub(crate) async fn check(&self) -> Result<(), StoreError> {
        self.check_backlog()?;
        let (id, owner) = (RecordId::from_bytes(rand::random()), rand::random());
        let lifetime = self.terms.limits.store_timeout + Duration::from_secs(1);
        // As large as a claim with its description, so that it finds no room either.
        let write = marker(id, owner, &[0; 512], lifetime).with_role(Role::Claim);
        let expected = Some(write.value.clone());
        if !self.try_write(Swap { expected: None, write }).await? {
            let message = "the store did not take a new record";
            return Err(StoreError::new(StoreErrorKind::Refused, message));
        }
        self.write(Swap { expected, write: marker(id, owner, &[], Duration::ZERO) }).await.map(drop)
    }

    pub(crate) fn write(&self, swap: Swap) -> impl Future<Output = Result<Written, StoreError>> {
        match swap.expected {
            None => self.call("insert", self.shared.store.insert(swap.write)),
            Some(expected) => self.call("swap", self.shared.store.swap(expected, swap.write)),
        }
    }

    /// Whether the write has landed. A store that resends can find the write itself.
    pub(crate) async fn try_write(&self, swap: Swap) -> Result<bool, StoreError> {
        let sent = swap.write.value.clone();
        Ok(match self.write(swap).await? {
            Written::Applied => true,
            Written::Found(found) => found == sent,
            Written::Absent => false,
        })
    }

    pub(crate) async fn read(&self, id: RecordId) -> Result<Option<Found>, StoreError> {
        Ok(self.call("read", self.shared.store.read(id)).await?.map(Found::by_read))
    }

    /// The cookies that a finished run has put aside. They are written just after its record.
    pub(crate) async fn cookies(&self, id: RecordId) -> Option<Bytes> {
        for _ in 0..COOKIE_READS {
            if let Some(Found { value, .. }) = self.read(id).await.ok()? {
                return Some(value.slice_ref(Record::decode(&value)?.1));
            }
            sleep(BETWEEN_COOKIE_READS).await;
        }
        None
    }

    pub(crate) async fn scan(&self, cursor: Option<Bytes>) -> Result<Page, StoreError> {
        self.call("scan", self.shared.store.scan(Scan::new(cursor))).await
    }

    /// Whether the record's run is alive although its lease has lapsed: a transaction holds the row,
    /// or the run has a heartbeat.
    pub(crate) async fn probe(&self, id: RecordId) -> Result<bool, StoreError> {
        let Some(transactor) = &self.shared.transactor else { return Ok(false) };
        Ok(self.call("probe", transactor.is_open(id)).await?
            || self.read(heartbeat_id(id)).await?.is_some())
    }

    /// Times a call to the store, and ends it at `store_timeout`.
    pub(super) fn call<T, E: From<StoreError>>(
        &self,
        operation: &'static str,
        mut call: BoxFuture<'_, Result<T, E>>,
    ) -> impl Future<Output = Result<T, E>> {
        let timer = StoreTimer::start();
        let mut deadline = Deadline::after(self.terms.limits.store_timeout);
        poll_fn(move |cx| {
            let reply = ready!(deadline.check(call.as_mut().poll(cx), cx));
            let result = reply.unwrap_or_else(|elapsed| {
                let message = "the store did not answer within `store_timeout`";
                Err(StoreError::with_source(StoreErrorKind::Uncertain, message, elapsed).into())
            });
            timer.stop(operation, result.is_err());
            Poll::Ready(result)
        })
    }
}
