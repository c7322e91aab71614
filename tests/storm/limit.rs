//! The stated limit: a process that is paused for longer than the grace can repeat an effect.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use testbed::eventually;
use tokio::time::Instant;

use crate::child::Setup;
use crate::clients::Clients;
use crate::fleet::Fleet;
use crate::ledger::Ledger;
use crate::server::LEASE;

pub const GRACE: Duration = Duration::from_secs(1);

pub fn trap(setup: &Setup) -> PathBuf {
    setup.directory.join("pause-the-next-run")
}

pub async fn show(fleet: &Fleet, clients: &Clients) {
    let effects = || Ledger::read(&fleet.setup.directory);
    fs::write(trap(&fleet.setup), "").unwrap();
    let (began, mut heard) = (Instant::now(), clients.new_submit());
    clients.insist(&mut heard).await;
    assert!(began.elapsed() >= LEASE + GRACE, "a retry ran within the grace");
    let receipts: Vec<_> = effects().iter().map(|effect| effect.receipt).collect();
    assert_eq!(receipts, heard.receipts, "the retry alone has taken effect");

    fleet.resume_all();
    let both = eventually("the paused run takes effect", || async {
        Some(effects()).filter(|effects| effects.len() > 1)
    });
    let submits: Vec<_> = both.await.iter().map(|effect| effect.submit).collect();
    assert_eq!(submits, [heard.submit; 2]);

    clients.insist(&mut heard).await;
    assert_eq!(heard.receipts, receipts, "the paused run changed the answer");
}
