//! Instances whose keys differ, as during a deploy.

use std::sync::Arc;

use axum::Router;
use bytes::Bytes;
use futures_util::TryStreamExt;
use tower_once::store::Store;
use tower_once::{Keyring, OnDoubt, OnceBuilder, RecordState, Resolution, ResolveError};

use crate::kit::{Handler, Stores, keyed};
use crate::raw::{self, holds};

const OLD: [u8; 32] = [1; 32];
const NEW: [u8; 32] = [2; 32];

fn with(stores: &Stores, keyring: Option<Keyring>) -> OnceBuilder<Arc<dyn Store>> {
    keyring.into_iter().fold(stores.once(0), OnceBuilder::encrypt)
}

pub async fn run(stores: &Stores) {
    older_records_carry_on(&stores.within("clear"), None).await;
    older_records_carry_on(&stores.within("rotated"), Some(Keyring::new(OLD))).await;
    what_cannot_be_opened_never_runs(&stores.within("no key"), None).await;
    what_cannot_be_opened_never_runs(&stores.within("wrong key"), Some(Keyring::new(NEW))).await;
    a_moved_or_damaged_value_is_in_doubt(&stores.within("moved")).await;
}

/// Leaves the key `crashed` as a crash in the handler's first run would.
async fn crash(stores: &Stores, handler: &Handler, app: &Router) {
    let running = keyed().key("crashed").doing("hold").spawn(app);
    handler.has_started(1).await;
    let id = handler.attempt(1).record_id();
    let claim = raw::value(stores, id).await;
    handler.release();
    running.await.unwrap();
    raw::put(stores, id, claim).await;
}

async fn older_records_carry_on(stores: &Stores, earlier: Option<Keyring>) {
    let handler = Handler::default();
    let before = handler.behind(with(stores, earlier));
    crash(stores, &handler, &before).await;
    keyed().key("doubt").doing("500").send(&before).await;
    keyed().key("free").doing("failed").send(&before).await;
    keyed().key("done").send(&before).await;

    let keyring = Keyring::new(NEW).also_reading([3; 32]).also_reading(OLD);
    let once = with(stores, Some(keyring)).on_doubt(OnDoubt::Rerun).build().unwrap();
    let (after, later) = (
        handler.router().layer(once.clone()),
        handler.behind(with(stores, Some(Keyring::new(NEW)))),
    );
    assert_eq!(keyed().key("done").send(&after).await, "201 run 4 again");
    for key in ["crashed", "doubt", "done"] {
        assert_eq!(keyed().key(key).json("{}").send(&after).await, "422 key-reused");
    }
    for (key, run) in [("crashed", 5), ("doubt", 6), ("free", 7)] {
        assert_eq!(keyed().key(key).send(&after).await.summary(), format!("201 run {run}"));
        assert_eq!(handler.attempt(run).downstream_id(), handler.attempt(run - 4).downstream_id());
        assert_eq!(keyed().key(key).send(&later).await.summary(), format!("201 run {run} again"));
        assert!(!holds(&raw::value(stores, handler.attempt(run).record_id()).await, "run "));
    }
    assert!(once.erase(&handler.attempt(4).record_id()).await.unwrap());
    assert_eq!(keyed().key("done").send(&later).await, "409 duplicate");
}

async fn what_cannot_be_opened_never_runs(stores: &Stores, theirs: Option<Keyring>) {
    let (handler, never) = (Handler::default(), Handler::default());
    let sealing = || with(stores, Some(Keyring::new(OLD)));
    let stranger = || with(stores, theirs.clone());
    let eager = [stranger().on_doubt(OnDoubt::Rerun), stranger().resumable()];
    let eager = eager.map(|builder| never.behind(builder));

    // With the key, a retry would resume it: it has not begun a step.
    crash(stores, &handler, &handler.behind(sealing().resumable())).await;
    let app = handler.behind(sealing());
    keyed().key("doubt").doing("500").send(&app).await;
    keyed().key("done").send(&app).await;
    let slow = Handler::default();
    let running = keyed().key("running").doing("hold").spawn(&slow.behind(sealing()));
    slow.has_started(1).await;

    for app in &eager {
        assert_eq!(keyed().key("running").send(app).await, "409 in-flight");
        for key in ["crashed", "doubt", "done"] {
            assert_eq!(keyed().key(key).send(app).await, "500 in-doubt", "{key}");
            assert_eq!(keyed().key(key).json("{}").send(app).await, "500 in-doubt", "{key}");
        }
    }
    assert_eq!(never.runs(), 0);
    slow.release();
    assert_eq!(running.await.unwrap(), "201 run 1");

    // If the key is lost for good, an operator can still settle it.
    let operator = stranger().build().unwrap();
    assert!(operator.erase(&handler.attempt(3).record_id()).await.is_err());
    for (key, run) in [("crashed", 1), ("doubt", 2)] {
        let id = handler.attempt(run).record_id();
        assert_eq!(operator.inspect(&id).await.unwrap().state, RecordState::InDoubt);
        let doubts: Vec<_> = operator.doubts().try_collect().await.unwrap();
        let doubt = doubts.iter().find(|doubt| doubt.record_id() == id).unwrap();
        let freed = operator.resolve_doubt(doubt, Resolution::NoEffect).await;
        assert!(matches!(freed, Err(ResolveError::Unreadable)), "{key}: {freed:?}");
        let found = Resolution::Done(http::Response::new(Bytes::from("found")));
        operator.resolve(&id, found).await.unwrap();
        assert_eq!(keyed().key(key).send(&eager[0]).await, "200 found again");
    }
    assert_eq!(keyed().key("done").send(&app).await, "201 run 3 again");
}

async fn a_moved_or_damaged_value_is_in_doubt(stores: &Stores) {
    let handler = Handler::default();
    let app = handler.behind(with(stores, Some(Keyring::new(OLD))).on_doubt(OnDoubt::Rerun));
    let (ann, bob) = (keyed(), keyed().user("bob"));
    ann.send(&app).await;
    bob.send(&app).await;
    let [of_ann, of_bob] = [1, 2].map(|run| handler.attempt(run).record_id());

    let value = raw::value(stores, of_ann).await;
    raw::put(stores, of_bob, value.clone()).await;
    let mut damaged = value.to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    raw::put(stores, of_ann, damaged.into()).await;

    assert_eq!(ann.send(&app).await, "500 in-doubt");
    assert_eq!(bob.send(&app).await, "500 in-doubt");
    assert_eq!(handler.runs(), 2);
}
