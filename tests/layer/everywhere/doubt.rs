//! Leases, and what follows when nobody knows how a run ended.

mod clock;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tower_once::{OnDoubt, RecordState, Resolution, ResolveError};

use crate::faulty::{Fault, Faulty};
use crate::kit::{Handler, Stores, keyed, order};

const LEASE: Duration = Duration::from_hours(1);

pub async fn a_handler_that_takes_three_leases_runs_once(stores: Stores) {
    clock::paused(stores, async |stores| {
        let handler = Handler::default();
        let apps = [0, 1].map(|instance| {
            let once = stores.once(instance).lease(LEASE).max_run(4 * LEASE);
            handler.behind(once.on_doubt(OnDoubt::Rerun))
        });
        let first = keyed().doing("hold").spawn(&apps[0]);
        handler.has_started(1).await;
        for _ in 0..15 {
            sleep(LEASE / 5).await;
            assert_eq!(keyed().send(&apps[1]).await, "409 in-flight");
        }
        assert!(!handler.attempt(1).is_lease_lost());
        handler.release();
        assert_eq!(first.await.unwrap(), "201 run 1");
        assert_eq!(keyed().send(&apps[1]).await, "201 run 1 again");
        assert_eq!(handler.runs(), 1);
    })
    .await;
}

pub async fn a_stale_owner_changes_nothing_after_a_takeover(stores: Stores) {
    clock::paused(stores, async |mut stores| {
        let cut_off = Faulty::over(Arc::clone(&stores.handles[0]));
        stores.handles[0] = Arc::new(cut_off.clone());
        let handler = Handler::default();
        let stale = stores.once(0).lease(LEASE).max_run(4 * LEASE).build().unwrap();
        let other = handler.behind(stores.once(1).on_doubt(OnDoubt::Rerun));
        let first = keyed().doing("hold").spawn(&handler.router().layer(stale.clone()));
        handler.has_started(1).await;

        cut_off.set(Fault::Down);
        sleep(LEASE * 9 / 10).await;
        assert!(!handler.attempt(1).is_lease_lost());
        assert_eq!(keyed().send(&other).await, "409 in-flight");
        sleep(LEASE / 10 + Duration::from_secs(1)).await;
        assert!(handler.attempt(1).is_lease_lost());
        handler.attempt(1).lease_lost().await;
        assert_eq!(keyed().send(&other).await, "201 run 2");
        assert!(handler.attempt(2).earlier_run_in_doubt());
        assert_eq!(handler.attempt(1).downstream_id(), handler.attempt(2).downstream_id());

        cut_off.set(Fault::None);
        handler.release();
        assert_eq!(first.await.unwrap(), "201 run 1");
        stale.drain().await;
        assert_eq!(keyed().send(&other).await, "201 run 2 again");
        assert_eq!(handler.runs(), 2);
    })
    .await;
}

pub async fn an_operator_settles_a_run_in_doubt(stores: Stores) {
    let handler = Handler::default();
    let grace = Duration::from_millis(20);
    let app = handler.behind(stores.once(0).grace(grace));
    let operator = stores.once(1).build().unwrap();
    let (paid, unpaid) = (order().key("paid"), order().key("unpaid"));
    assert_eq!(paid.clone().doing("500").send(&app).await, "500 run 1");
    assert_eq!(unpaid.clone().doing("500").send(&app).await, "500 run 2");

    let refusal = paid.send(&app).await;
    assert_eq!(refusal, "500 in-doubt");
    let id = refusal.record_id();
    assert_eq!(id, handler.attempt(1).record_id());
    assert_eq!(operator.inspect(&id).await.unwrap().state, RecordState::InDoubt);
    let receipt = http::Response::builder().status(202).body("receipt".into()).unwrap();
    operator.resolve(&id, Resolution::Done(receipt)).await.unwrap();
    assert_eq!(paid.send(&app).await, "202 receipt again");
    assert_eq!(paid.json("{}").send(&app).await, "422 key-reused");
    assert_eq!(operator.inspect(&id).await.unwrap().status, Some(http::StatusCode::ACCEPTED));
    let again = operator.resolve(&id, Resolution::NoEffect).await;
    assert!(matches!(again, Err(ResolveError::NotInDoubt(RecordState::Done))), "{again:?}");

    sleep(2 * grace).await;
    operator.resolve(&unpaid.send(&app).await.record_id(), Resolution::NoEffect).await.unwrap();
    assert_eq!(unpaid.send(&app).await, "201 run 3");
    assert_eq!(handler.runs(), 3);
}
