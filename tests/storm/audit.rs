//! What must hold when a storm is over.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::TryStreamExt;
use http::{Method, StatusCode};
use tokio::time::{Instant, sleep};
use tower_once::{Doubt, OnceLayer};

use crate::backend::Store;
use crate::clients::{Heard, is_encrypted, never_retries};
use crate::fleet::Fleet;
use crate::ledger::{Effect, Kind};
use crate::payments::{ADDS_A_STEP, REMOVES_A_STEP, is_undone_if_left};
use crate::server::{LEASE, relays_a_503};

/// What an allocator may add to a server's memory without anything having leaked.
const MEMORY_SLACK_KIB: u64 = 4096;
/// The stated size of a default journal, for each of the two layers.
const JOURNALS_KIB: u64 = 2 * 16 * 1024;
const TIME_TO_SETTLE: Duration = Duration::from_secs(240);

/// The receipt of each effect, by submit and kind.
pub struct Effects(BTreeMap<(i64, Kind), i64>);

impl Effects {
    /// Checks what every storm promises: no effect twice, and no success without its effect.
    pub fn checked(effects: Vec<Effect>, heard: &[Heard]) -> Self {
        let twice = repeated(&effects);
        let examples: Vec<_> = twice.iter().take(10).collect();
        assert!(twice.is_empty(), "{} effects happened twice, such as {examples:?}", twice.len());
        let ledger = Self(effects.iter().map(|it| ((it.submit, it.kind), it.receipt)).collect());
        for Heard { submit, receipts, is_duplicate, .. } in heard {
            assert!(receipts.len() <= 1, "submit {submit} had different successes: {receipts:?}");
            let charge = ledger.0.get(&(*submit, Kind::Charge));
            if let Some(receipt) = receipts.first() {
                assert_eq!(charge, Some(receipt), "submit {submit} lacks its effect");
            }
            assert!(charge.is_some() || !is_duplicate, "submit {submit} is a duplicate of nothing");
        }
        let owned: usize = heard.iter().map(|heard| ledger.of(heard.submit).len()).sum();
        assert_eq!(owned, ledger.0.len(), "an effect has no submit");
        println!("{} submits, {owned} effects, none twice and none missing", heard.len());
        ledger
    }

    fn of(&self, submit: i64) -> Vec<Kind> {
        let effects = self.0.range((submit, Kind::Reserve)..(submit + 1, Kind::Reserve));
        effects.map(|((_, kind), _)| *kind).collect()
    }
}

fn repeated(effects: &[Effect]) -> BTreeSet<(i64, Kind)> {
    let mut seen = BTreeSet::new();
    effects.iter().map(|it| (it.submit, it.kind)).filter(|effect| !seen.insert(*effect)).collect()
}

/// Waits until the sweep has left no doubt, and ends the servers.
pub async fn settle(fleet: &mut Fleet, observer: &OnceLayer) {
    let began = Instant::now();
    let is_settled = || async {
        let doubts: Vec<Doubt> = observer.doubts().try_collect().await.unwrap();
        let steps: Vec<_> = doubts.iter().map(Doubt::steps).collect();
        let is_in_time = doubts.is_empty() || began.elapsed() < TIME_TO_SETTLE;
        assert!(is_in_time, "doubts are left: {doubts:?}, with {steps:?}");
        doubts.is_empty()
    };
    loop {
        while !is_settled().await {
            sleep(Duration::from_millis(500)).await;
        }
        // A record is not listed while it has a lease, so only a list with no server left is whole.
        fleet.kill_servers();
        sleep(LEASE + Duration::from_secs(1)).await;
        if is_settled().await {
            return println!("no doubt left after {:.0?}", began.elapsed());
        }
        fleet.start_servers().await;
    }
}

pub fn plain(store: Store, heard: &[Heard], effects: &Effects) {
    let in_doubt: Vec<_> = heard.iter().filter(|heard| !heard.has_succeeded()).collect();
    assert!(!store.is_sql() || in_doubt.is_empty(), "a transactional submit ended in doubt");
    let (relayed, struck): (Vec<&Heard>, Vec<_>) =
        in_doubt.into_iter().partition(|heard| relays_a_503(heard.submit));
    let took_effect = struck.iter().filter(|heard| !effects.of(heard.submit).is_empty()).count();
    println!(
        "{} ended in doubt by a fault, of which {took_effect} took effect, and {} by a relayed 503",
        struck.len(),
        relayed.len()
    );
    let was_restored = heard.iter().any(|heard| heard.is_duplicate);
    assert!(was_restored || !store.is_forgetful(), "no retry met a restored record");
}

/// Shows that the faults do lose records, in both layers, and that the audit sees it.
pub fn unjournaled(effects: &[Effect]) {
    let twice = repeated(effects);
    let encrypted = twice.iter().filter(|(submit, _)| is_encrypted(*submit)).count();
    println!("{} effects happened twice, {encrypted} of them with encryption", twice.len());
    assert!(0 < encrypted && encrypted < twice.len(), "the faults lost no record of a layer");
}

pub async fn reconciled(observer: &OnceLayer, heard: &[Heard], effects: &Effects) {
    let mut endings = BTreeMap::<_, u64>::new();
    for Heard { submit, .. } in heard.iter().filter(|heard| !heard.has_succeeded()) {
        assert!(never_retries(*submit), "submit {submit} was retried and got no answer");
        let (ending, status) = match effects.of(*submit)[..] {
            [] => ("no effect", None),
            _ => ("done", Some(StatusCode::OK)),
        };
        assert_eq!(stored_status(observer, *submit).await, status, "the record of {submit}");
        *endings.entry(ending).or_default() += 1;
    }
    println!("submits whose clients left with no answer: {endings:?}");
}

pub async fn steps(observer: &OnceLayer, heard: &[Heard], effects: &Effects) {
    use Kind::*;

    let mut endings = BTreeMap::<_, u64>::new();
    for heard @ Heard { submit, release, .. } in heard {
        let may_be_undone = is_undone_if_left(*submit);
        let (may_skip_screen, may_get_receipt) =
            (*release < ADDS_A_STEP, *release < REMOVES_A_STEP);
        let (ending, status) = match effects.of(*submit)[..] {
            [Reserve, Charge, Book, Receipt] if may_skip_screen => {
                ("paid before the added step", Some(StatusCode::OK))
            }
            [Reserve, Screen, Charge, Book, Receipt] if may_get_receipt => {
                ("paid with the added step", Some(StatusCode::OK))
            }
            [Reserve, Screen, Charge, Book] => ("paid with no receipt", Some(StatusCode::OK)),
            [Reserve, Charge, Refund, Release] if may_be_undone && may_skip_screen => {
                ("refunded", Some(StatusCode::GONE))
            }
            [Reserve, Screen, Charge, Refund, Release] if may_be_undone => {
                ("refunded", Some(StatusCode::GONE))
            }
            [Reserve, Release] | [Reserve, Screen, Release] if may_be_undone => {
                ("released", Some(StatusCode::GONE))
            }
            [] if never_retries(*submit) => ("no effect", None),
            ref effects => panic!("submit {submit} is half done: {effects:?}"),
        };
        if ending == "paid with no receipt" {
            let newest = heard.answered_by.unwrap_or(REMOVES_A_STEP);
            assert!(newest >= REMOVES_A_STEP, "submit {submit} lacks its receipt");
        }
        if heard.has_succeeded() {
            assert_eq!(status, Some(StatusCode::OK), "submit {submit} succeeded, but is {ending}");
        } else {
            assert!(never_retries(*submit), "submit {submit} was retried and got no answer");
            assert_eq!(stored_status(observer, *submit).await, status, "the record of {submit}");
        }
        *endings.entry(ending).or_default() += 1;
    }
    println!("no payment half done: {endings:?}");
}

/// The status that a client would get if it came back, where its record is done.
async fn stored_status(observer: &OnceLayer, submit: i64) -> Option<StatusCode> {
    let id = observer.record_id(&[], &Method::POST, "/", &submit.to_string()).unwrap();
    observer.inspect(&id).await.unwrap().status
}

/// The first half of the samples warms up, and the second must add next to nothing. Default
/// journals can take the whole run to fill, so they may grow to their stated size.
pub fn memory(store: Store, samples: &[u64]) {
    let (early, late) = samples.split_at(samples.len().div_ceil(2));
    let early = *early.iter().max().unwrap();
    let late = late.iter().max().copied().unwrap_or(early);
    println!("server memory: at most {early} KiB in the first half, {late} KiB in the second");
    let journals = if store.is_forgetful() { JOURNALS_KIB } else { 0 };
    assert!(
        late <= early.max(samples[0] + journals) + MEMORY_SLACK_KIB,
        "the server's memory grows"
    );
}
