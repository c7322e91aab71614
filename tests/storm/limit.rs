//! The stated limit: a process that is paused for longer than the grace can repeat an effect.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use testbed::eventually;
use tokio::time::Instant;

use crate::child::Setup;
use crate::clients::Clients;
use crate::fleet::Fleet;
use crate::ledger::Ledger;
use crate::server::LEASE;

pub const GRACE: Duration = Duration::from_secs(1);
/// So that a paused server ends by itself if the test is killed.
const LONGEST_PAUSE: Duration = Duration::from_secs(180);

/// Pauses the server that makes the next run, by blocking its only runtime thread. A `STOP` signal
/// would not do: its sender can run on for a while before the kernel has stopped every thread.
#[derive(Clone)]
pub struct Trap {
    set: PathBuf,
    sprung: PathBuf,
}

impl Trap {
    pub fn of(setup: &Setup) -> Self {
        Self { set: setup.directory.join("trap-set"), sprung: setup.directory.join("trap-sprung") }
    }

    /// Returns whether this run was the one to be paused.
    pub fn pause_if_set(&self) -> bool {
        let is_caught = fs::rename(&self.set, &self.sprung).is_ok();
        let began = Instant::now();
        while is_caught && self.sprung.exists() && began.elapsed() < LONGEST_PAUSE {
            thread::sleep(Duration::from_millis(10));
        }
        is_caught
    }
}

pub async fn show(fleet: &Fleet, clients: &Clients) {
    let effects = || Ledger::read(&fleet.setup.directory);
    let trap = Trap::of(&fleet.setup);
    fs::write(&trap.set, "").unwrap();
    let (began, mut heard) = (Instant::now(), clients.new_submit());
    clients.insist(&mut heard).await;
    assert!(began.elapsed() >= LEASE + GRACE, "a retry ran within the grace");
    let receipts: Vec<_> = effects().iter().map(|effect| effect.receipt).collect();
    assert_eq!(receipts, heard.receipts, "the retry alone has taken effect");

    fs::remove_file(&trap.sprung).unwrap();
    let both = eventually("the paused run takes effect", || async {
        Some(effects()).filter(|effects| effects.len() > 1)
    });
    let submits: Vec<_> = both.await.iter().map(|effect| effect.submit).collect();
    assert_eq!(submits, [heard.submit; 2]);

    clients.insist(&mut heard).await;
    assert_eq!(heard.receipts, receipts, "the paused run changed the answer");
}
