//! A retry that meets a doubt.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tower_once::store::MemoryStore;
use tower_once::{Identity, LockLayer, OnDoubt, OnStoreError, OnceBuilder, RecordState};

use super::{DAY, GRACE, LEASE, Lookup, MOMENT, Says, crash, listed, on, retry_after};
use crate::faulty::{Fault, Faulty};
use crate::kit::{Handler, SECOND, count, form, keyed, order, users};

#[tokio::test(start_paused = true)]
async fn done_is_trusted_at_once_and_replayed() {
    let (store, handler, lookup) =
        (MemoryStore::new(), Handler::default(), Lookup::saying(Says::Done));
    crash(&store, keyed().doing("hang"), |once| handler.behind(lookup.on(once))).await;
    let once = lookup.on(on(&store)).build().unwrap();
    let app = handler.router().layer(once.clone());
    assert_eq!(keyed().json("{}").send(&app).await, "422 key-reused");
    assert_eq!(lookup.calls(), 0);
    for _ in 0..2 {
        assert_eq!(keyed().send(&app).await, "200 found again");
    }
    assert_eq!(keyed().json("{}").send(&app).await, "422 key-reused");
    assert_eq!((handler.runs(), lookup.calls()), (1, 1));
    assert_eq!(once.inspect(&handler.attempt(1).record_id()).await.unwrap().time_left, DAY);
}

#[tokio::test(start_paused = true)]
async fn no_effect_counts_only_from_a_call_that_began_after_the_grace() {
    let (handler, lookup) = (Handler::default(), Lookup::saying(Says::NoEffect));
    let app = handler.behind(lookup.on(on(&MemoryStore::new())));
    keyed().doing("504").send(&app).await;
    sleep(10 * SECOND).await;
    let early = keyed().send(&app).await;
    assert_eq!((early.summary(), retry_after(&early)), ("409 in-flight".into(), Some(20)));

    sleep(19 * SECOND).await;
    lookup.say(Says::NoEffect, 5);
    assert_eq!(keyed().send(&app).await, "409 in-flight");
    assert_eq!((handler.runs(), lookup.calls()), (1, 2));
    assert_eq!(keyed().send(&app).await, "201 run 2");
    assert_eq!(handler.attempt(1).downstream_id(), handler.attempt(2).downstream_id());
}

#[tokio::test(start_paused = true)]
async fn an_eager_client_neither_starves_itself_nor_floods_the_reconciler() {
    let (handler, lookup) = (Handler::default(), Lookup::saying(Says::NoEffect));
    lookup.say(Says::NoEffect, 2);
    let app = handler.behind(lookup.on(on(&MemoryStore::new())));
    keyed().doing("500").send(&app).await;
    let started = Instant::now();
    while keyed().doing("500").send(&app).await == "409 in-flight" {
        assert!(started.elapsed() < 2 * GRACE, "the grace never passed");
        sleep(MOMENT).await;
    }
    assert!((GRACE..GRACE + 5 * SECOND).contains(&started.elapsed()), "{:?}", started.elapsed());
    assert!(lookup.calls() <= 6, "{}", lookup.calls());
    // The second run's doubt has a whole grace of its own.
    assert_eq!(retry_after(&keyed().send(&app).await), Some(28));
    assert_eq!(handler.runs(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_that_fails_leaves_the_doubt_as_it_was_and_is_called_ever_less() {
    for says in [Says::CannotTell, Says::Panic] {
        let (handler, lookup) = (Handler::default(), Lookup::saying(says));
        let once = lookup.on(on(&MemoryStore::new())).build().unwrap();
        let app = handler.router().layer(once.clone());
        keyed().doing("500").send(&app).await;
        for pause in [1, 2, 4, 8, 16, 32, 64, 64] {
            let calls = lookup.calls();
            for _ in 0..3 {
                let reply = keyed().send(&app).await;
                assert_eq!(
                    (reply.summary(), retry_after(&reply)),
                    ("500 in-doubt".into(), Some(pause))
                );
            }
            assert_eq!(lookup.calls(), calls + 1);
            sleep(Duration::from_secs(pause)).await;
        }
        let doubt = listed(&once).await.remove(0);
        assert_eq!((doubt.time_left(), doubt.key()), (30 * DAY - 191 * SECOND, Some("k")));
        assert_eq!(handler.runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn it_runs_alone_under_a_lease_whatever_the_client_does() {
    let (store, handler, lookup) =
        (MemoryStore::new(), Handler::default(), Lookup::saying(Says::Done));
    lookup.say(Says::Done, 100);
    let apps = [0, 1].map(|_| handler.behind(lookup.on(on(&store)).lookup_timeout(4 * LEASE)));
    keyed().doing("500").send(&apps[0]).await;
    timeout(SECOND, keyed().send(&apps[0])).await.unwrap_err();
    sleep(3 * LEASE).await;
    assert_eq!(count(&keyed().copies(20, &apps).join_all().await, "409 in-flight"), 20);
    sleep(10 * SECOND).await;
    assert_eq!(keyed().send(&apps[1]).await, "200 found again");
    assert_eq!(lookup.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_that_dies_or_overruns_leaves_the_doubt() {
    let (store, handler, lookup) =
        (MemoryStore::new(), Handler::default(), Lookup::saying(Says::Done));
    let app = handler.behind(lookup.on(on(&store)).max_run(5 * SECOND));
    keyed().doing("500").send(&app).await;
    lookup.say(Says::NoEffect, 1000);
    assert_eq!(keyed().send(&app).await, "500 in-doubt");
    sleep(SECOND).await;
    crash(&store, keyed(), |once| handler.behind(lookup.on(once))).await;
    assert_eq!(keyed().send(&app).await, "500 in-doubt");
    lookup.say(Says::Done, 0);
    sleep(2 * SECOND).await;
    assert_eq!(keyed().send(&app).await, "200 found again");
    assert_eq!((handler.runs(), lookup.calls()), (1, 3));
}

#[tokio::test(start_paused = true)]
async fn a_doubt_goes_only_to_the_reconciler_that_its_claim_names() {
    let (store, handler, lookup) =
        (MemoryStore::new(), Handler::default(), Lookup::saying(Says::NoEffect));
    let charges = lookup.on(on(&store)).build().unwrap();
    let app = handler.router().layer(charges.clone());
    let refunds = handler.behind(Lookup::saying(Says::CannotTell).named("refunds", on(&store)));
    order().key("refund").doing("500").send(&refunds).await;
    order().key("derived").doing("500").send(&handler.behind(charges.to_builder())).await;
    let by_content = lookup.on(on(&store)).doubt_retention(DAY);
    order().doing("500").send(&handler.behind(by_content)).await;
    sleep(GRACE).await;

    assert_eq!(charges.sweep().await.unwrap().left, 3);
    for submit in [order().key("refund"), order().key("derived"), order()] {
        let reply = submit.send(&app).await;
        assert_eq!((reply.summary(), retry_after(&reply)), ("500 in-doubt".into(), None));
    }
    assert_eq!((handler.runs(), lookup.calls()), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_cut_off_is_dropped_when_its_lease_lapses() {
    for has_lock in [false, true] {
        let (store, handler) = (MemoryStore::new(), Handler::default());
        let (link, effects) = (Faulty::over(Arc::new(store.clone())), handler.clone());
        let mut app = axum::Router::new().fallback(async move || {
            sleep(LEASE + SECOND).await;
            effects.count(None).to_string()
        });
        if has_lock {
            app = app.layer(LockLayer::builder(store.clone(), users()).build().unwrap());
        }
        let once = Lookup::saying(Says::NoEffect).on(on(&link)).build().unwrap();
        let first = keyed().spawn(&app.layer(once));
        sleep(MOMENT).await;
        link.set(Fault::Down);
        let reply = first.await.unwrap();
        assert_eq!((reply.summary(), retry_after(&reply)), ("500 in-doubt".into(), Some(1)));
        sleep(10 * LEASE).await;
        assert_eq!(handler.runs(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_is_reconciled_and_never_shown() {
    let (handler, lookup) = (Handler::default(), Lookup::saying(Says::NoEffect));
    let once = lookup.on(on(&MemoryStore::new())).identity(Identity::Token).build().unwrap();
    let app = handler.router().layer(once.clone());
    let token = once.issue_token(&order().head()).await.unwrap();
    form(&token, "tea").doing("500").send(&app).await;
    sleep(GRACE).await;
    assert_eq!(form(&token, "tea").send(&app).await, "201 run 2");
    let doubt = lookup.calls.lock().remove(0);
    assert_eq!(
        (doubt.key(), doubt.downstream_id()),
        (None, Some(handler.attempt(1).downstream_id()))
    );
    assert_eq!(once.inspect(&doubt.record_id()).await.unwrap().state, RecordState::Done);
}

#[test]
fn settings_that_contradict_recovery_are_refused_by_name() {
    let new = || on(&MemoryStore::new()).build().unwrap().to_builder();
    let reconciling = || Lookup::saying(Says::Done).on(new());
    let cases: [(OnceBuilder, _); 11] = [
        (reconciling().on_doubt(OnDoubt::Rerun), "reconcile"),
        (reconciling().identity(Identity::Content), "reconcile"),
        (Lookup::saying(Says::Done).named("", new()), "reconcile"),
        (reconciling().doubt_retention(GRACE), "doubt_retention"),
        (new().resumable().doubt_retention(GRACE), "doubt_retention"),
        (reconciling().lookup_timeout(Duration::ZERO), "lookup_timeout"),
        (new().resumable().on_doubt(OnDoubt::Rerun), "resumable"),
        (new().resumable().on_store_error(OnStoreError::Bypass), "resumable"),
        (new().resumable().identity(Identity::Content), "resumable"),
        (new().resumable().max_steps(0), "max_steps"),
        (new().grace(Duration::MAX), "grace"),
    ];
    for (builder, setting) in cases {
        assert_eq!(builder.build().unwrap_err().setting(), setting);
    }
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn the_transactional_mode_takes_neither_a_reconciler_nor_steps() {
    let pool = sqlx::SqlitePool::connect_lazy("sqlite::memory:").unwrap();
    let store = tower_once::store::SqliteStore::new(pool);
    let new = || tower_once::OnceLayer::builder(store.clone(), users()).transactional();
    assert_eq!(new().resumable().build().unwrap_err().setting(), "resumable");
    assert_eq!(Lookup::saying(Says::Done).on(new()).build().unwrap_err().setting(), "reconcile");
}

#[tokio::test(start_paused = true)]
async fn waiting_out_the_grace_does_not_lengthen_the_pause_after_an_error() {
    let (handler, lookup) = (Handler::default(), Lookup::saying(Says::NoEffect));
    let app = handler.behind(lookup.on(on(&MemoryStore::new())));
    keyed().doing("500").send(&app).await;
    for _ in 0..GRACE.as_secs() {
        assert_eq!(keyed().send(&app).await, "409 in-flight");
        sleep(SECOND).await;
    }
    lookup.say(Says::CannotTell, 0);
    let reply = keyed().send(&app).await;
    assert_eq!((reply.summary(), retry_after(&reply)), ("500 in-doubt".into(), Some(1)));
}
