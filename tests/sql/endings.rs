//! What each ending of a handler does to its writes and to its key.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use http::StatusCode;
use sqlx::{Connection as _, Database as _};
use tokio::sync::Mutex;
use tower_http::catch_panic::CatchPanicLayer;
use tower_once::{OnceLayer, Outcome, Scope, Tx};

use super::ledger::{Gate, Ledger, Run, book, just_book, once, routes};
use super::{OtherDb, break_the_transaction};
use crate::client::{retry, submit};

scenarios!(
    a_success_is_committed_once_and_replayed,
    a_handler_that_never_asks_for_the_transaction_is_replayed,
    a_500_leaves_no_row_and_a_free_key,
    a_500_on_a_route_that_left_the_mode_is_in_doubt,
    a_400_leaves_no_row_and_a_free_key,
    a_panic_leaves_no_row_and_a_free_key,
    a_panic_with_the_connection_in_hand_leaves_no_row_and_a_free_key,
    an_overrun_leaves_no_row_and_a_free_key,
    a_body_that_breaks_off_leaves_no_row_and_a_free_key,
    a_422_leaves_no_row_and_is_replayed,
    an_explicit_done_commits_whatever_the_status,
    a_response_too_large_to_store_is_committed_once,
    a_client_that_leaves_does_not_stop_the_commit,
    a_swallowed_abort_commits_nothing,
    a_nested_begin_is_a_savepoint,
    a_nested_transaction_left_open_is_not_a_success,
    a_tx_kept_past_the_response_cannot_write,
    a_connection_held_past_the_response_is_rolled_back_when_let_go,
    a_tx_of_another_database_names_the_cause,
    a_tx_without_a_transactional_layer_names_the_cause,
);

/// Makes the first run book and then end as `ending` says. Checks that it leaves nothing and that
/// a retry books once, and gives the first status.
pub async fn first_run_leaves_nothing<F>(
    ledger: &Ledger,
    ending: impl Fn(Run) -> F + Clone + Send + Sync + 'static,
) -> StatusCode
where
    F: Future<Output = Response> + Send + 'static,
{
    let app = ledger.app(move |run| {
        let ending = ending.clone();
        async move {
            let response = run.book().await;
            if run.number == 0 { ending(run).await } else { response }
        }
    });
    let app = app.layer(CatchPanicLayer::new());
    let first = submit(&app, "a").await;
    assert_eq!(ledger.bookings().await, 0, "after {first:?}");

    let second = submit(&app, "a").await;
    second.assert_booked("a");
    assert!(!second.is_replay);
    assert_eq!(ledger.bookings().await, 1);
    ledger.assert_pool_is_clean().await;
    first.status
}

async fn a_success_is_committed_once_and_replayed() {
    let ledger = Ledger::new(1).await;
    let app = ledger.app(just_book);
    for is_replay in [false, true, true] {
        let reply = submit(&app, "a").await;
        reply.assert_booked("a");
        assert_eq!((reply.is_replay, ledger.bookings().await), (is_replay, 1));
    }
    ledger.assert_pool_is_clean().await;
}

async fn a_handler_that_never_asks_for_the_transaction_is_replayed() {
    let ledger = Ledger::new(1).await;
    let app = ledger.app(|run| async move { run.number.to_string() });
    assert_eq!(submit(&app, "a").await.body, "0");
    assert_eq!(submit(&app, "a").await.body, "0");
}

async fn a_500_leaves_no_row_and_a_free_key() {
    let ending = |_| async { StatusCode::INTERNAL_SERVER_ERROR.into_response() };
    assert_eq!(first_run_leaves_nothing(&Ledger::new(2).await, ending).await, 500);
}

async fn a_500_on_a_route_that_left_the_mode_is_in_doubt() {
    let ledger = Ledger::new(1).await;
    let layer = once(&ledger.store).build().unwrap().to_builder().non_transactional();
    let app = Router::new().fallback(|| async { StatusCode::INTERNAL_SERVER_ERROR });
    let app = app.layer(layer.build().unwrap());
    assert_eq!(submit(&app, "a").await.status, 500);
    submit(&app, "a").await.assert_refused("in-doubt");
}

async fn a_400_leaves_no_row_and_a_free_key() {
    let ending = |_| async { StatusCode::BAD_REQUEST.into_response() };
    assert_eq!(first_run_leaves_nothing(&Ledger::new(1).await, ending).await, 400);
}

async fn a_panic_leaves_no_row_and_a_free_key() {
    let ending = |_| async { panic!("the handler's own panic") };
    assert_eq!(first_run_leaves_nothing(&Ledger::new(2).await, ending).await, 500);
}

async fn a_panic_with_the_connection_in_hand_leaves_no_row_and_a_free_key() {
    let ending = |run: Run| async move {
        let mut connection = run.tx.lock().await.unwrap();
        let _nested = connection.begin().await.unwrap();
        panic!("the handler's own panic")
    };
    assert_eq!(first_run_leaves_nothing(&Ledger::new(1).await, ending).await, 500);
}

async fn an_overrun_leaves_no_row_and_a_free_key() {
    let ledger = Ledger::new(2).await;
    let stuck = routes(|run| async move {
        run.book().await;
        pending::<()>().await
    });
    let stuck = stuck.layer(once(&ledger.store).max_run(Duration::from_secs(1)).build().unwrap());
    let first = submit(&stuck, "a").await;
    assert!(first.status.is_server_error(), "{first:?}");
    assert_ne!(first.code().as_deref(), Some("in-doubt"));
    assert_eq!(ledger.bookings().await, 0);

    retry(&ledger.app(just_book), "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_body_that_breaks_off_leaves_no_row_and_a_free_key() {
    let ending = |_| async {
        let chunks = [Ok("half"), Err(std::io::Error::other("broken"))];
        Body::from_stream(futures_util::stream::iter(chunks)).into_response()
    };
    assert!(first_run_leaves_nothing(&Ledger::new(2).await, ending).await.is_server_error());
}

async fn a_422_leaves_no_row_and_is_replayed() {
    let ledger = Ledger::new(2).await;
    let app = ledger.app(|run| async move {
        run.book().await;
        (StatusCode::UNPROCESSABLE_ENTITY, format!("refused by run {}", run.number))
    });
    for _ in 0..2 {
        let reply = submit(&app, "a").await;
        assert_eq!((reply.status.as_u16(), &*reply.body), (422, "refused by run 0"));
        assert_eq!(ledger.bookings().await, 0);
    }
}

async fn an_explicit_done_commits_whatever_the_status() {
    let ledger = Ledger::new(2).await;
    let app = ledger.app(|run| async move {
        (StatusCode::PAYMENT_REQUIRED, Extension(Outcome::Done), run.book().await)
    });
    for _ in 0..2 {
        assert_eq!(submit(&app, "a").await.status, 402);
        assert_eq!(ledger.bookings().await, 1);
    }
}

async fn a_response_too_large_to_store_is_committed_once() {
    let ledger = Ledger::new(2).await;
    let app = routes(|run| async move {
        run.book().await;
        "x".repeat(5000)
    });
    let app = app.layer(once(&ledger.store).max_response_body(1000).build().unwrap());
    assert_eq!(submit(&app, "a").await.body.len(), 5000);
    assert_eq!(ledger.bookings().await, 1);
    submit(&app, "a").await.assert_refused("duplicate");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_client_that_leaves_does_not_stop_the_commit() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let layer = once(&ledger.store).build().unwrap();
    let app = gate.after_booking().layer(layer.clone());
    tokio::select! {
        reply = submit(&app, "a") => panic!("{reply:?}"),
        () = gate.wait_for_arrival() => gate.open(),
    }
    layer.drain().await;
    assert_eq!(ledger.bookings().await, 1);
    assert!(submit(&app, "a").await.is_replay);
}

async fn a_swallowed_abort_commits_nothing() {
    let ledger = Ledger::new(1).await;
    let other = ledger.database.with_counters().await;
    let ending = move |run: Run| {
        let other = other.clone();
        async move {
            let mut connection = run.tx.lock().await.unwrap();
            break_the_transaction(&mut connection, &other).await;
            let _swallowed = book(&mut connection, "later").await;
            run.booked()
        }
    };
    assert_eq!(first_run_leaves_nothing(&ledger, ending).await, 503);
}

async fn a_nested_begin_is_a_savepoint() {
    let ledger = Ledger::new(1).await;
    let app = ledger.app(|run| async move {
        let mut connection = run.tx.lock().await.unwrap();
        let mut kept = connection.begin().await.unwrap();
        book(&mut kept, "kept").await.unwrap();
        kept.commit().await.unwrap();
        let mut dropped = connection.begin().await.unwrap();
        book(&mut dropped, "dropped").await.unwrap();
        if run.number == 0 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
    });
    assert_eq!(submit(&app, "a").await.status, 500);
    assert_eq!(ledger.bookings().await, 0);
    assert_eq!(submit(&app, "a").await.status, 200);
    assert_eq!(ledger.database.count("bookings WHERE request = 'kept'").await, 1);
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_nested_transaction_left_open_is_not_a_success() {
    let ending = |run: Run| async move {
        std::mem::forget(run.tx.lock().await.unwrap().begin().await.unwrap());
        run.booked()
    };
    assert_eq!(first_run_leaves_nothing(&Ledger::new(1).await, ending).await, 503);
}

async fn a_tx_kept_past_the_response_cannot_write() {
    let ledger = Ledger::new(1).await;
    let kept = Arc::new(Mutex::new(None));
    let keeper = Arc::clone(&kept);
    let app = ledger.app(move |run| {
        let keeper = Arc::clone(&keeper);
        async move { keeper.lock().await.insert(run).book().await }
    });
    submit(&app, "a").await.assert_booked("a");

    let run = kept.lock().await.take().unwrap();
    let error = run.tx.lock().await.expect_err("the transaction is still open");
    assert!(error.to_string().contains("ended"), "{error}");
    ledger.assert_pool_is_clean().await;
}

async fn a_connection_held_past_the_response_is_rolled_back_when_let_go() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let held = gate.clone();
    let app = routes(move |run| {
        let (held, tx) = (held.clone(), run.tx.clone());
        async move {
            let response = run.book().await;
            let holder = held.clone();
            tokio::spawn(async move {
                let connection = tx.lock().await.unwrap();
                holder.pass().await;
                drop(connection);
                // The `Tx` itself lives on.
                pending::<()>().await;
            });
            held.wait_for_arrival().await;
            response
        }
    });
    let layer = once(&ledger.store).store_timeout(Duration::from_secs(3)).build().unwrap();
    let first = submit(&app.layer(layer), "a").await;
    assert!(first.cause.contains("still holds"), "{first:?}");

    gate.open();
    retry(&ledger.app(just_book), "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_tx_of_another_database_names_the_cause() {
    let ledger = Ledger::new(1).await;
    let app = Router::new().route("/", post(|_: Tx<OtherDb>| async {}));
    let reply = submit(&app.layer(once(&ledger.store).build().unwrap()), "a").await;
    reply.assert_refused("misconfigured");
    assert!(reply.cause.contains(&format!("a `Tx` of {}", OtherDb::NAME)), "{reply:?}");
    submit(&ledger.app(just_book), "a").await.assert_booked("a");
}

async fn a_tx_without_a_transactional_layer_names_the_cause() {
    let ledger = Ledger::new(1).await;
    let plain = OnceLayer::builder(ledger.store.clone(), Scope::header("x-user"));
    let plain = plain.store_timeout(super::ledger::STORE_TIMEOUT).build().unwrap();
    for app in [routes(just_book), routes(just_book).layer(plain)] {
        let reply = submit(&app, "a").await;
        reply.assert_refused("misconfigured");
        assert!(reply.cause.contains("transactional()"), "{reply:?}");
    }
    // The handler never ran, so the key is not in doubt.
    submit(&ledger.app(just_book), "a").await.assert_booked("a");
}
