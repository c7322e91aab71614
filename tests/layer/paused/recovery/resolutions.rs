//! What an operator or a reconciler says about a submit with steps.

use std::collections::BTreeMap;

use tokio::time::sleep;
use tower_once::store::MemoryStore;
use tower_once::{Doubt, Resolution, ResolveError};

use super::ledger::Ledger;
use super::log::Log;
use super::{DAY, GRACE, Lookup, Says, crash, listed, on, receipt, retry_after};
use crate::kit::{SECOND, keyed};

const UNCHECKED: &str = "reserve! charge! mail!";

#[tokio::test(start_paused = true)]
async fn a_doubt_with_steps_has_each_steps_id_and_none_of_its_own() {
    for (place, booked) in [("start-hangs-later", 0), ("charge-hangs-after", 2)] {
        let (store, ledger) = (MemoryStore::new(), Ledger::default());
        crash(&store, keyed().doing(place), |once| ledger.app(UNCHECKED, once)).await;
        let doubt = listed(&on(&store).build().unwrap()).await.remove(0);
        assert_eq!(doubt.downstream_id(), None);
        let json = serde_json::to_value(&doubt).unwrap();
        let shown = json["steps"].as_array().unwrap().iter();
        let shown: Vec<_> = shown.map(|step| step["downstream_id"].as_str().unwrap()).collect();
        let asked = ["reserve", "charge"].map(|name| doubt.steps().downstream_id(name));
        assert_eq!(ledger.ids(), shown);
        assert_eq!(ledger.ids(), asked[..booked]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrong_no_effect_does_not_charge_again() {
    for script in ["charge mail", "reserve charge mail"] {
        for by_hand in [false, true] {
            let (store, ledger) = (MemoryStore::new(), Ledger::default());
            let lookup = Lookup::saying(Says::NoEffect);
            let app = |once| ledger.app(script, lookup.on(once));
            crash(&store, keyed().doing("charge-hangs-after"), app).await;
            sleep(GRACE).await;
            let once = lookup.on(on(&store)).resumable().build().unwrap();
            if by_hand {
                once.resolve_doubt(&listed(&once).await[0], Resolution::NoEffect).await.unwrap();
            } else {
                once.sweep().await.unwrap();
            }
            assert!(listed(&once).await.iter().all(|doubt| doubt.steps().open().is_none()));

            // Neither time nor a run that gets nowhere makes the record forget the doubt.
            sleep(DAY / 2).await;
            keyed().doing("start-panics-later").spawn(&app(on(&store))).await.ok();
            assert_eq!(keyed().send(&app(on(&store))).await, "200 paid");
            assert_eq!(ledger.names(), script);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn step_done_lets_a_retry_or_the_sweep_do_the_rest() {
    for (by_sweep, answer) in [(false, "200 paid"), (true, "200 finished again")] {
        let (store, ledger) = (MemoryStore::new(), Ledger::default());
        let once = ledger.finishing(UNCHECKED, on(&store)).build().unwrap();
        let app = ledger.app(UNCHECKED, ledger.finishing(UNCHECKED, on(&store)));
        keyed().doing("charge-fails-after").send(&app).await;
        assert_eq!(keyed().send(&app).await, "500 in-doubt");
        let found = Resolution::step_done("charge", 81);
        once.resolve_doubt(&listed(&once).await[0], found).await.unwrap();
        assert_eq!(listed(&once).await[0].steps().get("charge").unwrap(), Some(81));
        if by_sweep {
            sleep(GRACE).await;
            assert_eq!(once.sweep().await.unwrap().done, 1);
        }
        assert_eq!(keyed().send(&app).await, answer);
        assert_eq!(ledger.names(), "reserve charge mail");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_can_say_step_done_and_then_finish_the_submit() {
    let (store, ledger) = (MemoryStore::new(), Ledger::default());
    let shared = ledger.clone();
    let once = on(&store).resumable().reconcile("charges", move |doubt: Doubt| {
        let (ledger, steps) = (shared.clone(), doubt.steps());
        async move {
            if let Some(open) = steps.open() {
                let entry = ledger.find(steps.downstream_id(&open)).await?.ok_or("not found")?;
                return Ok(Resolution::step_done(&open, entry));
            }
            ledger.follow(&steps, UNCHECKED, "").await?;
            Ok(receipt("finished"))
        }
    });
    let (once, app) =
        (once.build().unwrap(), ledger.app(UNCHECKED, Lookup::saying(Says::Panic).on(on(&store))));
    keyed().doing("charge-fails-after").send(&app).await;
    for done in [0, 1] {
        sleep(GRACE).await;
        let sweep = once.sweep().await.unwrap();
        assert_eq!((sweep.done, sweep.failed), (done, 0));
    }
    assert_eq!(keyed().send(&app).await, "200 finished again");
    assert_eq!(ledger.names(), "reserve charge mail");
}

#[tokio::test(start_paused = true)]
async fn step_done_replaces_a_value_only_once_a_run_has_failed_to_read_it() {
    let (store, ledger) = (MemoryStore::new(), Ledger::default());
    let (app, operator) = (ledger.app(UNCHECKED, on(&store)), on(&store).build().unwrap());
    let id = keyed().doing("charge-fails-after").send(&app).await.record_id();
    operator.resolve(&id, Resolution::step_done("charge", "not a number")).await.unwrap();
    let early = operator.resolve(&id, Resolution::step_done("charge", 2)).await;
    assert!(matches!(early, Err(ResolveError::StepFinished { .. })), "{early:?}");

    assert_eq!(keyed().send(&app).await, "500 in-doubt");
    operator.resolve(&id, Resolution::step_done("charge", 2)).await.unwrap();
    assert_eq!(keyed().send(&app).await, "200 paid");
    assert_eq!(ledger.names(), "reserve charge mail");
}

#[tokio::test(start_paused = true)]
async fn a_resolution_that_would_change_nothing_is_an_error_that_says_why() {
    let (store, ledger) = (MemoryStore::new(), Ledger::default());
    let (app, operator) = (ledger.app(UNCHECKED, on(&store)), on(&store).build().unwrap());
    let id = keyed().doing("mail-is-refused-before").send(&app).await.record_id();
    sleep(GRACE).await;
    for (resolution, why) in [
        (Resolution::NoEffect, "no step is open"),
        (Resolution::step_done("chrage", 2), r#"no step "chrage""#),
        (Resolution::step_done("mail", 3), r#"no step "mail""#),
        (Resolution::step_done("charge", 7), r#""charge" is finished already"#),
        (Resolution::step_done("charge", BTreeMap::from([((1, 2), 3)])), "as JSON"),
    ] {
        let error = operator.resolve(&id, resolution).await.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
    assert_eq!(keyed().send(&app).await, "200 paid");
    assert_eq!(ledger.names(), "reserve charge mail");
}

#[tokio::test(start_paused = true)]
async fn a_reconcilers_no_effect_with_no_open_step_is_a_failure_that_says_why() {
    let (store, ledger, log) = (MemoryStore::new(), Ledger::default(), Log::start());
    let layer = || Lookup::saying(Says::NoEffect).on(on(&store)).resumable();
    let app = ledger.app(UNCHECKED, layer());
    keyed().doing("mail-is-refused-before").send(&app).await;
    sleep(GRACE).await;
    assert_eq!(layer().build().unwrap().sweep().await.unwrap().failed, 1);
    log.assert_line(&["WARN", "no step is open"]);
    assert_eq!(keyed().send(&app).await, "200 paid");
}

#[tokio::test(start_paused = true)]
async fn a_check_that_keeps_failing_is_asked_ever_less() {
    for has_sweep in [false, true] {
        let (store, ledger, script) = (MemoryStore::new(), Ledger::default(), "charge mail");
        let layer = || ledger.finishing(script, on(&store));
        let app = ledger.app(script, layer());
        keyed().doing("charge-fails-after").send(&app).await;
        if has_sweep {
            tokio::spawn(layer().build().unwrap().sweep_every(SECOND));
        }
        ledger.fail_lookups(true);
        for _ in 0..1500 {
            let reply = keyed().send(&app).await;
            assert!(reply == "500 in-doubt" && retry_after(&reply).is_some(), "{reply:?}");
            sleep(SECOND / 10).await;
        }
        assert!((8..=16).contains(&ledger.lookups()), "{} lookups", ledger.lookups());
        ledger.fail_lookups(false);
        sleep(65 * SECOND).await;
        assert_eq!(keyed().send(&app).await.status, 200);
        assert_eq!(ledger.names(), script);
    }
}
