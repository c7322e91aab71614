//! Responses that leave the store, or never reach it.

use std::io;
use std::sync::Arc;

use axum::Router;
use bytes::Bytes;
use http::{Response, StatusCode};
use tower_once::store::Store;
use tower_once::{
    Attempt, DoNotStore, EraseError, JobError, JobFailure, OnceBuilder, RecordId, RecordState,
    Resolution,
};

use crate::kit::{Handler, SECOND, Stores, keyed};
use crate::raw::{self, CARD, holds};

type Builder = OnceBuilder<Arc<dyn Store>>;

pub async fn run(stores: &Stores) {
    erasing_keeps_the_fact_the_payload_and_the_expiry(stores, stores.within("erase").once(0)).await;
    only_a_settled_record_is_erased(stores.within("unsettled").once(0)).await;
    a_marked_response_is_never_stored(&stores.within("marked")).await;
    a_jobs_value_is_erased(stores).await;
}

pub async fn erasing_keeps_the_fact_the_payload_and_the_expiry(stores: &Stores, builder: Builder) {
    let (handler, once) = (Handler::default(), builder.retention(3600 * SECOND).build().unwrap());
    let app = handler.router().layer(once.clone());
    assert_eq!(keyed().send(&app).await, "201 run 1");
    let id = handler.attempt(1).record_id();
    let before = raw::entry(stores, id).await;

    // A layer with another retention must not give the record its own.
    let support = once.to_builder().retention(SECOND).build().unwrap();
    assert!(support.erase(&id).await.unwrap());
    assert!(!support.erase(&id).await.unwrap());

    let after = raw::entry(stores, id).await;
    assert!(after.value.len() < before.value.len() && !holds(&after.value, "run 1"));
    assert!(after.ttl.abs_diff(before.ttl) < 120 * SECOND, "{before:?}, then {after:?}");
    let seen = once.inspect(&id).await.unwrap();
    assert_eq!((seen.state, seen.status), (RecordState::Done, Some(StatusCode::CREATED)));
    assert_eq!(keyed().send(&app).await, "409 duplicate");
    assert_eq!(keyed().json("{}").send(&app).await, "422 key-reused");
    assert_eq!(handler.runs(), 1);
}

async fn only_a_settled_record_is_erased(builder: Builder) {
    let (handler, once) = (Handler::default(), builder.build().unwrap());
    let app = handler.router().layer(once.clone());
    assert!(!once.erase(&RecordId::from_bytes([9; 32])).await.unwrap());

    keyed().doing("failed").send(&app).await;
    let id = handler.attempt(1).record_id();
    assert!(!once.erase(&id).await.unwrap());

    let running = keyed().doing("hold 500").spawn(&app);
    handler.has_started(2).await;
    assert!(matches!(once.erase(&id).await, Err(EraseError::Unsettled(RecordState::Pending))));
    handler.release();
    running.await.unwrap();
    assert!(matches!(once.erase(&id).await, Err(EraseError::Unsettled(RecordState::InDoubt))));

    once.resolve(&id, Resolution::Done(Response::new(Bytes::from(CARD)))).await.unwrap();
    assert!(once.erase(&id).await.unwrap());
    assert_eq!(keyed().send(&app).await, "409 duplicate");
    assert_eq!(handler.runs(), 2);
}

async fn a_marked_response_is_never_stored(stores: &Stores) {
    for (key, is_streamed) in [("whole", false), ("streamed", true)] {
        let handler = Handler::default();
        let counter = handler.clone();
        let show_card = async move |attempt: Attempt| {
            counter.count(Some(attempt));
            let later = futures_util::stream::once(async {
                tokio::task::yield_now().await;
                Ok::<_, io::Error>(CARD)
            });
            let body = if is_streamed { axum::body::Body::from_stream(later) } else { CARD.into() };
            (DoNotStore, [("x-card", CARD)], body)
        };
        let app = Router::new().fallback(show_card).layer(stores.once(0).build().unwrap());
        assert_eq!(keyed().key(key).send(&app).await.body, CARD);
        assert!(!holds(&raw::value(stores, handler.attempt(1).record_id()).await, CARD));
        assert_eq!(keyed().key(key).send(&app).await, "409 duplicate");
        assert_eq!(handler.runs(), 1);
    }
}

async fn a_jobs_value_is_erased(stores: &Stores) {
    let jobs = raw::jobs(stores).build().unwrap();
    let job = async |_| Ok::<_, JobFailure<io::Error>>(CARD.to_owned());
    jobs.run("erased", "k", job).await.unwrap();
    let id = jobs.record_id("erased", "k");
    assert!(holds(&raw::value(stores, id).await, CARD));
    assert!(jobs.erase(&id).await.unwrap());
    assert!(!holds(&raw::value(stores, id).await, CARD));
    assert!(matches!(jobs.run("erased", "k", job).await, Err(JobError::Duplicate { .. })));
}
