//! What must hold when a storm is over.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::TryStreamExt;
use http::{Method, StatusCode};
use tokio::time::{Instant, sleep};
use tower_once::{Doubt, OnceLayer};

use crate::backend::Store;
use crate::clients::{Heard, never_retries};
use crate::fleet::Fleet;
use crate::ledger::{Effect, Kind};
use crate::payments::{ADDS_A_STEP, OLD_NAME, RENAMES_A_STEP, has_begun, is_undone_if_left};
use crate::server::LEASE;

/// What an allocator may add to a server's memory without anything having leaked.
const MEMORY_SLACK_KIB: u64 = 4096;
const TIME_TO_SETTLE: Duration = Duration::from_secs(240);

/// The receipt of each effect, by submit and kind.
pub struct Effects(BTreeMap<(i64, Kind), i64>);

impl Effects {
    /// Checks what every storm promises: no effect twice, and no success without its effect.
    pub fn checked(effects: Vec<Effect>, heard: &[Heard]) -> Self {
        let mut ledger = BTreeMap::new();
        for Effect { submit, kind, receipt } in effects {
            let earlier = ledger.insert((submit, kind), receipt);
            assert_eq!(earlier, None, "submit {submit} has the effect {kind:?} twice");
        }
        let ledger = Self(ledger);
        for Heard { submit, receipts, .. } in heard {
            assert!(receipts.len() <= 1, "submit {submit} had different successes: {receipts:?}");
            if let Some(receipt) = receipts.first() {
                let charge = ledger.0.get(&(*submit, Kind::Charge));
                assert_eq!(charge, Some(receipt), "submit {submit} lacks its effect");
            }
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

/// Waits for the sweep, and ends the servers. Gives the submits that the renamed step holds up.
pub async fn settle(fleet: &mut Fleet, observer: &OnceLayer) -> BTreeSet<i64> {
    let began = Instant::now();
    let list = || async {
        let doubts: Vec<Doubt> = observer.doubts().try_collect().await.unwrap();
        let (renamed, others): (Vec<_>, Vec<_>) =
            doubts.into_iter().partition(|doubt| has_begun(&doubt.steps(), OLD_NAME));
        let is_in_time = others.is_empty() || began.elapsed() < TIME_TO_SETTLE;
        assert!(is_in_time, "doubts are left: {others:#?}");
        others.is_empty().then_some(renamed)
    };
    loop {
        while list().await.is_none() {
            sleep(Duration::from_secs(1)).await;
        }
        // A record is not listed while it has a lease, so only a list with no server left is whole.
        fleet.kill_servers();
        sleep(LEASE + Duration::from_secs(1)).await;
        if let Some(renamed) = list().await {
            println!(
                "no doubt left after {:.0?}, but {} of a renamed step",
                began.elapsed(),
                renamed.len()
            );
            return renamed.iter().map(|doubt| doubt.key().unwrap().parse().unwrap()).collect();
        }
        fleet.start_servers().await;
    }
}

pub fn plain(store: Store, heard: &[Heard], effects: &Effects) {
    let in_doubt: Vec<_> = heard.iter().filter(|heard| heard.receipts.is_empty()).collect();
    let took_effect = in_doubt.iter().filter(|heard| !effects.of(heard.submit).is_empty()).count();
    println!("{} ended in doubt, of which {took_effect} took effect", in_doubt.len());
    assert!(store == Store::Redis || in_doubt.is_empty(), "a transactional submit ended in doubt");
}

pub async fn reconciled(observer: &OnceLayer, heard: &[Heard], effects: &Effects) {
    let mut endings = BTreeMap::<_, u64>::new();
    for Heard { submit, .. } in heard.iter().filter(|heard| heard.receipts.is_empty()) {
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

pub async fn steps(
    observer: &OnceLayer,
    heard: &[Heard],
    effects: &Effects,
    renamed: &BTreeSet<i64>,
) {
    use Kind::*;

    let mut endings = BTreeMap::<_, u64>::new();
    for Heard { submit, receipts, release, met_a_deploy } in heard {
        let may_be_undone = is_undone_if_left(*submit);
        let (ending, status) = match effects.of(*submit)[..] {
            _ if renamed.contains(submit) => {
                assert!(*release < RENAMES_A_STEP, "submit {submit} never had the old step");
                ("in doubt by the renaming", None)
            }
            [Reserve, Charge, Book, Receipt] if *release < ADDS_A_STEP => {
                ("paid in four steps", Some(StatusCode::OK))
            }
            [Reserve, Charge, Book, Receipt, Reward] => {
                ("paid in five steps", Some(StatusCode::OK))
            }
            [Reserve, Charge, Refund, Release] if may_be_undone => {
                ("refunded", Some(StatusCode::GONE))
            }
            [Reserve, Release] if may_be_undone => ("released", Some(StatusCode::GONE)),
            [] if never_retries(*submit) => ("no effect", None),
            ref effects => panic!("submit {submit} is half done: {effects:?}"),
        };
        if receipts.is_empty() {
            let is_excused = never_retries(*submit) || *met_a_deploy;
            assert!(is_excused, "submit {submit} was retried and got no answer");
            assert_eq!(stored_status(observer, *submit).await, status, "the record of {submit}");
        } else {
            assert_eq!(status, Some(StatusCode::OK), "submit {submit} succeeded, but is {ending}");
        }
        *endings.entry(ending).or_default() += 1;
    }
    println!("no payment half done: {endings:?}");
    assert!(!renamed.is_empty(), "the renaming met no submit");
}

/// The status that a client would get if it came back, where its record is done.
async fn stored_status(observer: &OnceLayer, submit: i64) -> Option<StatusCode> {
    let id = observer.record_id(&[], &Method::POST, "/", &submit.to_string()).unwrap();
    observer.inspect(&id).await.unwrap().status
}

/// The first half of the samples warms up, and the second must add next to nothing.
pub fn memory(samples: &[u64]) {
    let (early, late) = samples.split_at(samples.len().div_ceil(2));
    let early = *early.iter().max().unwrap();
    let late = late.iter().max().copied().unwrap_or(early);
    println!("server memory: at most {early} KiB in the first half, {late} KiB in the second");
    assert!(late <= early + MEMORY_SLACK_KIB, "the server's memory grows");
}
