//! Listing doubts, how long they are kept, and settling one by hand.

use std::time::SystemTime;

use futures_util::TryStreamExt;
use tokio::time::sleep;
use tower_once::store::{MemoryStore, Store, StoreErrorKind, Write};
use tower_once::{DoubtCause, Identity, OnDoubt, RecordId, Resolution, ResolveError};

use super::{DAY, GRACE, Lookup, MOMENT, Says, crash, listed, on, receipt};
use crate::faulty::Faulty;
use crate::kit::{Handler, SECOND, form, keyed, order};

#[tokio::test(start_paused = true)]
async fn a_crash_is_listed_with_its_description() {
    let (store, handler, before) = (MemoryStore::new(), Handler::default(), SystemTime::now());
    let submit = keyed().to("PUT", "/orders/7?card=4242").doing("hang");
    let label = "é".repeat(100) + "\n" + &"é".repeat(100);
    crash(&store, submit, |once| handler.behind(once.label(move |_| Some(label.clone())))).await;

    let once = on(&store).build().unwrap();
    order().key("done").send(&handler.router().layer(once.clone())).await;
    order().key("running").doing("hang").spawn(&handler.router().layer(once.clone()));
    sleep(MOMENT).await;
    let [doubt] = &listed(&once).await[..] else { panic!("one doubt was expected") };
    assert_eq!(doubt.record_id(), handler.attempt(1).record_id());
    assert_eq!(
        (doubt.method(), doubt.path(), doubt.key()),
        (Some("PUT"), Some("/orders/7"), Some("k"))
    );
    assert_eq!(doubt.label().unwrap().len(), 255);
    assert_eq!(doubt.downstream_id(), Some(handler.attempt(1).downstream_id()));
    assert_eq!(doubt.cause(), DoubtCause::LeaseLapsed);
    assert!(doubt.started_at().unwrap() >= before - SECOND);
    assert!((30 * DAY - SECOND..=30 * DAY).contains(&doubt.time_left()));

    let json = serde_json::to_value(doubt).unwrap();
    assert_eq!((&json["cause"], &json["path"]), (&"lease-lapsed".into(), &"/orders/7".into()));
    assert_eq!(json["record_id"], doubt.record_id().to_string());
    assert!(!format!("{doubt:?}{json}").contains('\n'));
    assert!(listed(&on(&store).namespace("other").build().unwrap()).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_pending_value_holds_no_user_token_query_or_body_and_a_done_one_no_description() {
    let (store, handler) = (MemoryStore::new(), Handler::default());
    let once = on(&store).identity(Identity::Token).label(|_| Some("customer 9".into()));
    let once = once.build().unwrap();
    let token = once.issue_token(&order().user("annabel").head()).await.unwrap();
    let submit = form(&token, "oolong").user("annabel").to("POST", "/orders?card=4242");
    let run = submit.doing("hold").spawn(&handler.router().layer(once));
    handler.has_started(1).await;
    let stored = async || {
        let entry = store.read(handler.attempt(1).record_id()).await.unwrap().unwrap();
        String::from_utf8_lossy(&entry.value).into_owned()
    };
    let pending = stored().await;
    assert!(pending.contains("/orders") && pending.contains("customer 9"));
    for secret in ["annabel", "oolong", "card=", token.as_str()] {
        assert!(!pending.contains(secret), "{secret}");
    }
    handler.release();
    run.await.unwrap();
    assert!(!stored().await.contains("/orders") && !stored().await.contains("customer 9"));
}

#[tokio::test(start_paused = true)]
async fn a_doubt_is_kept_for_its_own_retention() {
    type Set = fn(tower_once::OnceBuilder) -> tower_once::OnceBuilder;
    let cases: [(Set, _, _); 7] = [
        (|once| once, keyed(), 30 * DAY),
        (|once| once.retention(DAY / 24), keyed(), 30 * DAY),
        (|once| once.retention(40 * DAY), keyed(), 40 * DAY),
        (|once| once.doubt_retention(3 * DAY).retention(DAY), keyed(), 3 * DAY),
        (|once| once, order(), 120 * SECOND),
        (|once| once.retention(2 * DAY), order(), 120 * SECOND),
        (|once| once.doubt_retention(DAY), order(), DAY),
    ];
    for (set, submit, kept) in cases {
        let once = set(on(&MemoryStore::new()).build().unwrap().to_builder()).build().unwrap();
        let handler = Handler::default();
        submit.doing("500").send(&handler.router().layer(once.clone())).await;
        let doubt = listed(&once).await.remove(0);
        assert_eq!((doubt.time_left(), doubt.cause()), (kept, DoubtCause::UnknownOutcome));
        assert_eq!(doubt.downstream_id(), Some(handler.attempt(1).downstream_id()));
    }
}

#[tokio::test(start_paused = true)]
async fn no_effect_waits_for_the_grace_and_done_does_not() {
    let (store, handler) = (MemoryStore::new(), Handler::default());
    let app = handler.behind(on(&store));
    // The record's own grace and retention count, and not the operator's.
    let operator = on(&store).grace(SECOND).retention(5 * DAY).build().unwrap();
    order().key("paid").doing("500").send(&app).await;
    let paid = listed(&operator).await.remove(0);
    operator.resolve_doubt(&paid, receipt("paid")).await.unwrap();
    assert_eq!(order().key("paid").send(&app).await, "200 paid again");
    assert_eq!(operator.inspect(&paid.record_id()).await.unwrap().time_left, DAY);

    keyed().doing("500").send(&app).await;
    let doubt = listed(&operator).await.remove(0);
    sleep(GRACE - SECOND).await;
    let early = operator.resolve_doubt(&doubt, Resolution::NoEffect).await;
    assert!(matches!(early, Err(ResolveError::WithinGrace { time_left: SECOND, .. })), "{early:?}");
    sleep(SECOND).await;
    operator.resolve_doubt(&doubt, Resolution::NoEffect).await.unwrap();
    assert_eq!(keyed().send(&app).await, "201 run 3");
}

#[tokio::test(start_paused = true)]
async fn an_old_finding_is_refused_after_another_run_but_not_after_a_lookup() {
    let (store, handler) = (MemoryStore::new(), Handler::default());
    let once = Lookup::saying(Says::CannotTell).on(on(&store)).build().unwrap();
    let app = handler.router().layer(once.clone());
    keyed().doing("500").send(&app).await;
    let first = listed(&once).await.remove(0);
    keyed().doing("500").send(&handler.behind(on(&store).on_doubt(OnDoubt::Rerun))).await;
    sleep(GRACE).await;
    for finding in [Resolution::NoEffect, receipt("stale")] {
        assert!(matches!(once.resolve_doubt(&first, finding).await, Err(ResolveError::Changed)));
    }

    order().key("other").doing("500").send(&app).await;
    let doubt = listed(&once).await.into_iter().find(|doubt| doubt.key() == Some("other")).unwrap();
    assert_eq!(once.sweep().await.unwrap().failed, 1);
    once.resolve_doubt(&doubt, receipt("paid")).await.unwrap();
    assert_eq!(order().key("other").send(&app).await, "200 paid again");
}

#[tokio::test(start_paused = true)]
async fn a_value_that_cannot_be_read_is_listed_everywhere_and_never_run() {
    let (store, handler, lookup) =
        (MemoryStore::new(), Handler::default(), Lookup::saying(Says::NoEffect));
    let once = lookup.on(on(&store)).build().unwrap();
    keyed().doing("500").send(&handler.router().layer(once.clone())).await;
    let id = handler.attempt(1).record_id();
    let value = store.read(id).await.unwrap().unwrap().value;
    let cut = Write::new(id, value.slice(..value.len() - 1), DAY);
    store.swap(value, cut).await.unwrap();
    store.insert(Write::new(RecordId::from_bytes([7; 32]), "\x02later".into(), DAY)).await.unwrap();

    let doubts = listed(&on(&store).namespace("other").build().unwrap()).await;
    assert_eq!(doubts.len(), 2);
    for doubt in doubts {
        assert_eq!(
            (doubt.cause(), doubt.path(), doubt.downstream_id()),
            (DoubtCause::Unreadable, None, None)
        );
    }
    assert_eq!(once.sweep().await.unwrap().left, 2);
    assert_eq!(
        keyed().send(&handler.behind(on(&store).on_doubt(OnDoubt::Rerun))).await,
        "500 in-doubt"
    );
    assert_eq!((handler.runs(), lookup.calls()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_store_with_no_scan_says_so_and_still_reconciles_a_retry() {
    let (store, handler) = (Faulty::memory(), Handler::default());
    let once = Lookup::saying(Says::Done).on(on(&store)).build().unwrap();
    let app = handler.router().layer(once.clone());
    assert_eq!(order().key("first").send(&app).await, "201 run 1");
    assert_eq!(store.calls(), ["insert", "swap"]);
    keyed().doing("500").send(&app).await;

    let error = once.doubts().try_next().await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Unsupported);
    assert!(error.to_string().contains("implement `Store::scan`"));
    assert_eq!(once.sweep().await.unwrap_err().kind(), StoreErrorKind::Unsupported);
    assert_eq!(keyed().send(&app).await, "200 found again");
}
