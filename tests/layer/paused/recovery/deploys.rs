//! A submit that one version of a handler leaves unfinished, and another version meets.

use axum::Router;
use tokio::time::sleep;
use tower_once::store::MemoryStore;
use tower_once::{Resolution, ResolveError};

use super::ledger::Ledger;
use super::log::Log;
use super::{GRACE, crash, listed, on, retry_after};
use crate::kit::{Reply, keyed};

const NAMES: [&str; 4] = ["reserve", "charge", "book", "receipt"];
const FIRST: &str = "reserve charge book receipt";

/// Before the first step, and before, after and beyond the effect of each of these.
fn places(names: &[&str]) -> Vec<String> {
    let around = |name| ["before", "after", "later"].map(|when| format!("{name}-hangs-{when}"));
    names.iter().flat_map(around).chain(["start-hangs-later".to_owned()]).collect()
}

#[derive(Default)]
struct Shop {
    store: MemoryStore,
    ledger: Ledger,
}

impl Shop {
    fn version(&self, script: &str) -> Router {
        self.ledger.app(script, on(&self.store))
    }

    async fn crash(&self, script: &str, place: &str) {
        let app = |once| self.ledger.app(script, self.ledger.finishing(script, once));
        crash(&self.store, keyed().doing(place), app).await;
    }

    /// Retries for long enough that two open steps can each wait out a grace.
    async fn retry(&self, script: &str) -> Reply {
        let app = self.version(script);
        for _ in 0..3 {
            keyed().send(&app).await;
            sleep(GRACE).await;
        }
        keyed().send(&app).await
    }

    async fn sweep(&self, script: &str) {
        let once = self.ledger.finishing(script, on(&self.store)).build().unwrap();
        for _ in 0..3 {
            sleep(GRACE).await;
            once.sweep().await.unwrap();
        }
    }

    /// Has a retry or the sweep finish the submit, and leave no doubt.
    async fn finish(&self, script: &str, by_sweep: bool, case: &str) {
        if by_sweep {
            self.sweep(script).await;
        } else {
            assert_eq!(self.retry(script).await, "200 paid again", "{case}");
        }
        assert!(listed(&on(&self.store).build().unwrap()).await.is_empty(), "{case}");
    }

    /// How often each of [`NAMES`] took effect. `pay` is the charge under another name.
    fn effects(&self) -> [usize; 4] {
        let renamed = |name| if name == "charge" { self.ledger.count("pay") } else { 0 };
        NAMES.map(|name| self.ledger.count(name) + renamed(name))
    }
}

#[tokio::test(start_paused = true)]
async fn an_added_step_strands_no_submit_even_if_it_crashes_too() {
    for position in 0..=NAMES.len() {
        let script = [&NAMES[..position], &["+screen"], &NAMES[position..]].concat().join(" ");
        for place in places(&NAMES) {
            for second_place in places(&["screen"]) {
                for by_sweep in [false, true] {
                    let (shop, case) =
                        (Shop::default(), format!("{script}: {place}, {second_place}, {by_sweep}"));
                    shop.crash(FIRST, &place).await;
                    shop.crash(&script, &second_place).await;
                    shop.finish(&script, by_sweep, &case).await;
                    assert_eq!(
                        (shop.effects(), shop.ledger.count("screen")),
                        ([1; 4], 1),
                        "{case}"
                    );
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_retired_step_strands_no_submit() {
    for (index, name) in NAMES.into_iter().enumerate() {
        let script = FIRST.replace(name, &format!("-{name}"));
        for place in places(&NAMES) {
            for by_sweep in [false, true] {
                let (shop, case) = (Shop::default(), format!("{script}: {place}, {by_sweep}"));
                shop.crash(FIRST, &place).await;
                let mut expected = [1; 4];
                expected[index] = shop.ledger.count(name);
                shop.finish(&script, by_sweep, &case).await;
                assert_eq!(shop.effects(), expected, "{case}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rename_an_undeclared_change_or_a_rollback_repeats_nothing_and_can_be_retried() {
    let with_screen = "reserve +screen charge book receipt";
    let renamed = "reserve pay book receipt";
    // The version that crashes, the one that cannot always finish, how often not, and the fix.
    for (crashes, meets, refusals, finishes) in [
        (FIRST, renamed, 9, FIRST),
        (renamed, FIRST, 9, "reserve charge|pay book receipt"),
        (FIRST, "reserve screen charge book receipt", 9, with_screen),
        (FIRST, "reserve charge receipt", 6, FIRST),
        (FIRST, "reserve charge book", 3, FIRST),
        (with_screen, FIRST, 12, "reserve -screen charge book receipt"),
        ("reserve charge -book receipt", FIRST, 3, "reserve charge +book receipt"),
    ] {
        let run = crashes.split(' ').filter(|word| !word.starts_with('-'));
        let names: Vec<_> = run.map(|word| word.trim_matches('+')).collect();
        let mut refused = 0;
        for place in places(&names) {
            let (shop, case) = (Shop::default(), format!("{crashes}, then {meets}: {place}"));
            shop.crash(crashes, &place).await;
            let reply = shop.retry(meets).await;
            if reply != "200 paid again" {
                refused += 1;
                let refusal = (&*reply.summary(), retry_after(&reply));
                assert_eq!(refusal, ("500 in-doubt", Some(1)), "{case}");
                shop.sweep(meets).await;
                shop.finish(finishes, false, &case).await;
                assert_eq!(shop.effects(), [1; 4], "{case}");
            }
            let effects = shop.effects();
            assert!(effects[..2] == [1, 1] && effects.iter().all(|&count| count <= 1), "{case}");
        }
        assert_eq!(refused, refusals, "{crashes}, then {meets}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_log_names_the_step_that_a_version_lacks_and_what_to_do() {
    for (script, parts) in [
        ("reserve pay", ["charge", "restore its name", "`steps.retire`", "`added`"].as_slice()),
        ("reserve", &[r#"step="charge""#, "restore the step", "`steps.retire`"]),
    ] {
        let (shop, log) = (Shop::default(), Log::start());
        shop.crash(FIRST, "charge-hangs-later").await;
        assert_eq!(keyed().send(&shop.version(script)).await, "500 in-doubt");
        log.assert_line(&[&["ERROR"], parts].concat());
    }
}

/// No step has a check, so a step that the record forgets takes effect again.
#[tokio::test(start_paused = true)]
async fn undoing_or_resolving_one_of_two_open_steps_leaves_the_other() {
    let script = "reserve! +screen! charge!";
    for (order, resolution, open) in [
        ("screen-is-refused-before", None, "charge"),
        ("screen-fails-before", Some(Resolution::NoEffect), "charge"),
        ("screen-fails-after", Some(Resolution::step_done("screen", 3)), "charge"),
        ("screen-fails-after", Some(Resolution::step_done("charge", 2)), "screen"),
    ] {
        let shop = Shop::default();
        let operator = on(&shop.store).build().unwrap();
        shop.crash("reserve! charge!", "charge-hangs-after").await;
        let before_the_deploy = listed(&operator).await.remove(0);
        keyed().doing(order).send(&shop.version(script)).await;
        sleep(GRACE).await;
        if let Some(resolution) = resolution {
            let stale = operator.resolve_doubt(&before_the_deploy, Resolution::NoEffect).await;
            assert!(matches!(stale, Err(ResolveError::Changed)), "{stale:?}");
            operator.resolve_doubt(&listed(&operator).await[0], resolution).await.unwrap();
        }
        assert_eq!(shop.retry(script).await, "500 in-doubt", "{order}");
        let doubt = listed(&operator).await.remove(0);
        assert_eq!(doubt.steps().open().as_deref(), Some(open), "{order}");

        operator.resolve_doubt(&doubt, Resolution::step_done(open, 9)).await.unwrap();
        assert_eq!(shop.retry(script).await, "200 paid again", "{order}");
        assert_eq!(shop.ledger.names(), "reserve charge screen", "{order}");
    }
}
