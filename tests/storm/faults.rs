//! What is done to a storm's servers and store, and when.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use crate::backend::Backend;
use crate::clients::{Clients, Heard};
use crate::fleet::Fleet;
use crate::ledger::Kind;
use crate::payments::{ADDS_A_STEP, REMOVES_A_STEP, RENAMES_A_STEP, TAKES_THE_NAME_BACK};
use crate::provider::Provider;
use crate::server::{LEASE, STORE_TIMEOUT};

const LONG_PAUSE: Duration = LEASE.saturating_add(Duration::from_millis(300));
const SHORT_PAUSE: Duration = Duration::from_millis(200);
/// Long enough for the senders of the stalled writes to give up.
const STALL: Duration = STORE_TIMEOUT.saturating_add(Duration::from_millis(150));
/// Enough new submits to reach every shard.
const PROBES: usize = 32;

pub struct Scene {
    pub backend: Backend,
    pub fleet: Fleet,
    pub clients: Arc<Clients>,
    /// Submits that were sent for a fault's sake.
    pub extras: JoinSet<Heard>,
}

/// The release that is deployed before this fault, if any. They come early, so that the last one has
/// most of the run in which to show a leak.
pub fn release_due(fault: u64, faults: u64) -> Option<u64> {
    let gap = (faults / 10).max(1);
    let renamed_at = gap * 3;
    let plan = [
        (gap, ADDS_A_STEP),
        (gap * 2, REMOVES_A_STEP),
        (renamed_at, RENAMES_A_STEP),
        // Clients are waiting for this one, and they give up in the end.
        (renamed_at + gap.min(8), TAKES_THE_NAME_BACK),
    ];
    plan.into_iter().find(|(due, _)| *due == fault).map(|(_, release)| release)
}

impl Scene {
    pub async fn strike(&mut self, fault: u64) {
        let Self { backend, fleet, clients, .. } = self;
        let round = fault / 10;
        let Backend::Forgetful(redis) = backend else {
            return match fault % 10 {
                0 | 5 => fleet.kill_one().await,
                1 | 6 => backend.cut_connections(round).await,
                2 => fleet.pause_one(LONG_PAUSE).await,
                3 | 9 => clients.hang_up(),
                4 => backend.fail(round).await,
                7 => fleet.pause_one(SHORT_PAUSE).await,
                _ => backend.stall(round, STALL).await,
            };
        };
        // No server is killed, since its journal would go with it.
        match fault % 10 {
            0 => return fleet.pause_one(LONG_PAUSE).await,
            1 => redis.restart_empty(round).await,
            2 => return redis.take_snapshot(round).await,
            3 | 8 => return clients.hang_up(),
            4 => return backend.stall(round, STALL).await,
            5 => redis.restart_from_snapshot(round).await,
            6 => return fleet.pause_one(SHORT_PAUSE).await,
            7 => backend.fail(round).await,
            _ => return backend.cut_connections(round).await,
        }
        self.wait_out_the_hold().await;
    }

    /// A server that was paused during the hold could not restore its records in time.
    async fn wait_out_the_hold(&mut self) {
        let probes: JoinSet<_> = (0..PROBES)
            .map(|_| Arc::clone(&self.clients).finish(self.clients.new_submit()))
            .collect();
        for heard in probes.join_all().await {
            self.extras.spawn(std::future::ready(heard));
        }
    }

    /// Besides the submits that the deploy itself cuts off, it meets one that is open at the charge
    /// and one that is open at the receipt, however the traffic falls.
    pub async fn deploy(&mut self, release: u64) {
        let provider = Provider::at(self.fleet.setup.provider_port);
        let mut open = vec![self.clients.leave_open(&provider, Kind::Charge).await];
        if release <= REMOVES_A_STEP {
            open.push(self.clients.leave_open(&provider, Kind::Receipt).await);
        }
        self.clients.during_deploy(release, self.fleet.deploy(release)).await;
        for mut heard in open {
            self.clients.send_until_handled(&mut heard).await;
            self.extras.spawn(Arc::clone(&self.clients).finish(heard));
        }
    }
}
