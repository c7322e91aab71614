//! The life of a record, written once for keys, content, tokens, locks and jobs. It knows no HTTP.
//!
//! Any write can land late or twice. So every value names its owner, a record is changed only by
//! a swap from a value that was seen, and an owner that meets its own name carries on from there.

mod attempt;
mod background;
mod bid;
mod claim;
mod detach;
mod lease;
mod look;
mod operator;
mod record;
mod settle;
mod terms;
mod transaction;
mod waiting;
mod watchdog;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::Bytes;
use tokio::sync::Semaphore;

pub use self::attempt::Attempt;
use self::background::Background;
pub(crate) use self::claim::{Claim, Interrupted};
pub(crate) use self::detach::{Detachable, Tether};
pub(crate) use self::look::{Subject, Verdict};
pub use self::operator::{RecordState, ResolveError};
pub(crate) use self::settle::{Answer, Ending};
pub use self::terms::{ConfigError, OnDoubt};
pub(crate) use self::terms::{FOREVER, Kind, Limits, Terms, check_lifetime, check_wait};
pub(crate) use self::transaction::Unit;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(crate) use self::transaction::UnitError;
use self::waiting::Rooms;
use self::watchdog::Watchdog;
use crate::RecordId;
use crate::deadline::Deadline;
use crate::store::transaction::Transactor;
use crate::store::{Entry, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written};
use crate::telemetry::{self, StoreTimer};

const WITHDRAWALS_AT_ONCE: usize = 16;

/// A store and the work in progress on it, shared by a layer and those built from it.
pub(crate) struct Shared {
    store: Arc<dyn Store>,
    background: Arc<Background>,
    rooms: Rooms,
    watchdog: Watchdog,
    withdrawals: Semaphore,
}

impl Shared {
    pub(crate) fn new(store: Arc<dyn Store>) -> Arc<Self> {
        telemetry::register();
        Arc::new(Self {
            store,
            background: Arc::default(),
            rooms: Rooms::default(),
            watchdog: Watchdog::default(),
            withdrawals: Semaphore::new(WITHDRAWALS_AT_ONCE),
        })
    }
}

/// Claims records of one kind, on one set of terms.
pub(crate) struct Engine {
    shared: Arc<Shared>,
    terms: Terms,
    transactor: Option<Arc<dyn Transactor>>,
}

impl Engine {
    pub(crate) fn new(
        shared: Arc<Shared>,
        terms: Terms,
        transactor: Option<Arc<dyn Transactor>>,
    ) -> Arc<Self> {
        Arc::new(Self { shared, terms, transactor })
    }

    pub(crate) fn kind(&self) -> Kind {
        self.terms.kind
    }

    pub(crate) fn max_run(&self) -> std::time::Duration {
        self.terms.limits.max_run
    }

    pub(crate) async fn drain(&self) {
        self.shared.background.drain().await;
    }

    /// Runs `work` in a task that `drain` waits for. The caller bounds its time.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.shared.background.spawn(work);
    }

    fn insert(&self, write: Write) -> impl Future<Output = Result<Written, StoreError>> {
        self.call("insert", self.shared.store.insert(write))
    }

    fn read(&self, id: RecordId) -> impl Future<Output = Result<Option<Entry>, StoreError>> {
        self.call("read", self.shared.store.read(id))
    }

    fn swap(
        &self,
        expected: Bytes,
        write: Write,
    ) -> impl Future<Output = Result<Written, StoreError>> {
        self.call("swap", self.shared.store.swap(expected, write))
    }

    fn call<T>(
        &self,
        operation: &'static str,
        mut call: StoreFuture<'_, T>,
    ) -> impl Future<Output = Result<T, StoreError>> {
        let timer = StoreTimer::start();
        let mut deadline = Deadline::after(self.terms.limits.store_timeout);
        poll_fn(move |cx| {
            let reply = ready!(deadline.check(call.as_mut().poll(cx), cx));
            let result = reply.unwrap_or_else(|elapsed| {
                let message = "the store did not answer within `store_timeout`";
                Err(StoreError::with_source(StoreErrorKind::Uncertain, message, elapsed))
            });
            timer.stop(operation, result.is_err());
            Poll::Ready(result)
        })
    }
}
