//! One correct store, behind links that delay, drop, repeat and reorder.

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower_once::RecordId;
use tower_once::store::{
    Entry, Page, Scan, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written,
};

use crate::world::{LEASE, Process, World};

struct Row {
    value: Bytes,
    expires: Instant,
    /// Only a held lock lives for exactly one lease.
    is_held_lock: bool,
    writer: Arc<Process>,
    /// Gives a scan an order that a seed repeats, which a token's id does not.
    serial: u64,
}

#[derive(Default)]
pub struct Records {
    rows: HashMap<RecordId, Row>,
    writes: u64,
    /// When a held lock last ran out, with no release and no cooldown.
    pub lock_lapsed: Option<Instant>,
}

impl Records {
    pub fn writer_has_crashed(&self, id: RecordId) -> bool {
        self.rows.get(&id).is_some_and(|row| row.writer.is_dead())
    }

    fn read(&mut self, id: RecordId) -> Option<Entry> {
        let row = self.rows.get(&id)?;
        if row.expires > Instant::now() {
            return Some(Entry::new(row.value.clone(), row.expires - Instant::now()));
        }
        if row.is_held_lock {
            self.lock_lapsed = Some(row.expires);
        }
        self.rows.remove(&id);
        None
    }

    fn scan(&mut self, scan: &Scan) -> Page {
        let mut ids: Vec<_> = self.rows.keys().copied().collect();
        ids.sort_by_key(|id| self.rows[id].serial);
        let live = ids.into_iter().filter_map(|id| Some((id, self.read(id)?)));
        Page::new(live.filter(|(_, entry)| scan.wants(&entry.value)).collect(), None)
    }

    fn write(&mut self, expected: Option<&Bytes>, write: &Write, by: &Arc<Process>) -> Written {
        let found = self.read(write.id).map(|entry| entry.value);
        if found.as_ref() != expected {
            return found.map_or(Written::Absent, Written::Found);
        }
        self.writes += 1;
        let row = Row {
            value: write.value.clone(),
            expires: Instant::now() + write.ttl,
            is_held_lock: write.ttl == LEASE,
            writer: Arc::clone(by),
            serial: self.writes,
        };
        self.rows.insert(write.id, row);
        Written::Applied
    }
}

/// One process's way to the records.
pub struct Link {
    pub world: Arc<World>,
    pub records: Arc<Mutex<Records>>,
    pub process: Arc<Process>,
    /// The percentage of calls that meet a fault. With `None` they also take no time.
    pub fault_rate: Option<u64>,
}

impl Link {
    async fn call<T: Send + 'static>(
        &self,
        apply: impl Fn(&mut Records) -> T + Clone + Send + 'static,
    ) -> Result<T, StoreError> {
        let Some(fault_rate) = self.fault_rate else {
            return Ok(apply(&mut self.records.lock()));
        };
        let world = &self.world;
        let note = |what| world.note(what, self.process.number);
        // A task, so that what was sent lands even if its sender has given up or died.
        let send = |delay: Duration| {
            let (records, apply) = (Arc::clone(&self.records), apply.clone());
            tokio::spawn(async move {
                sleep(delay).await;
                apply(&mut records.lock())
            })
        };
        let broken = || StoreError::new(StoreErrorKind::Uncertain, "the connection broke");
        let exchange = async {
            if self.process.is_cut_off() {
                return pending().await;
            }
            let (mut there, mut back) = (world.millis(0..8), world.millis(0..8));
            if world.is_stormy() && world.chance(fault_rate) {
                match world.roll(0..8) {
                    0 => {
                        note("call refused");
                        return Err(StoreError::new(StoreErrorKind::Refused, "not connected"));
                    }
                    1 => {
                        note("call dropped");
                        return pending().await;
                    }
                    2 => {
                        note("reply dropped");
                        send(there);
                        return pending().await;
                    }
                    3 => {
                        note("call lands after its error");
                        send(world.millis(0..1500));
                        return Err(broken());
                    }
                    4 => {
                        note("call repeated later");
                        send(world.millis(0..1500));
                    }
                    5 => {
                        note("call resent, and the copy answered");
                        send(there);
                        there += world.millis(1..60);
                    }
                    6 => {
                        note("call delayed");
                        there = world.millis(20..400);
                    }
                    _ => {
                        note("reply delayed");
                        back = world.millis(20..200);
                    }
                }
            }
            let reply = send(there).await.map_err(|_| broken())?;
            sleep(back).await;
            Ok(reply)
        };
        self.process.run(exchange).await
    }

    fn write(&self, expected: Option<Bytes>, write: Write) -> StoreFuture<'_, Written> {
        let by = Arc::clone(&self.process);
        Box::pin(self.call(move |records| records.write(expected.as_ref(), &write, &by)))
    }
}

impl Store for Link {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        self.write(None, write)
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(self.call(move |records| records.read(id)))
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        self.write(Some(expected), write)
    }

    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        Box::pin(self.call(move |records| records.scan(&scan)))
    }
}
