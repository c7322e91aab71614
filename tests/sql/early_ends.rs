//! Transactions on a server that end behind the layer's back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::response::IntoResponse;
use futures_util::FutureExt;
use http::StatusCode;
use sqlx::{AssertSqlSafe, Connection as _, Executor, Pool};
use tower_http::catch_panic::CatchPanicLayer;

use super::crashes::kill_when_ready;
use super::database::Database;
use super::ledger::{Ledger, Run, book, just_book, once, routes};
use super::{BEFORE_EARLY_ENDS, EARLY_ENDS, Server, SqlStore, break_the_transaction};
use crate::client::{retry, submit};
use crate::log::Log;
use crate::tap::Tap;

scenarios!(
    every_early_end_is_in_doubt_whatever_the_handler_answers,
    a_commit_by_hand_is_in_doubt_after_a_kill,
    a_commit_by_hand_is_in_doubt_after_a_cut_connection,
    a_cut_connection_alone_frees_the_key,
    a_failed_nested_begin_is_in_doubt,
    a_commit_after_an_abort_is_in_doubt,
    an_abort_inside_a_savepoint_frees_the_key,
);

/// Checks that three submits of `key` leave it in doubt, and that the log gives `cause`.
async fn assert_in_doubt(app: &Router, key: &str, cause: &str) {
    let log = Log::default();
    let first = log.during(submit(app, key)).await;
    // A panic reaches the client as whatever the layers outside make of it.
    if !key.ends_with("panic") {
        assert_eq!(first.code().as_deref(), Some("in-doubt"), "{key}: {first:?}");
    }
    assert_eq!(first.status, 500, "{key}: {first:?}");
    log.assert_has(cause).await;
    for _ in 0..2 {
        let again = retry(app, key).await;
        assert_eq!(again.code().as_deref(), Some("in-doubt"), "{key}: {again:?}");
    }
}

async fn every_early_end_is_in_doubt_whatever_the_handler_answers() {
    // MariaDB keeps procedures beside its accounts.
    let server = Server::start_with_accounts().await;
    let ledger = Ledger::within(Database::at(server.url()), 1).await;
    ledger.database.run(BEFORE_EARLY_ENDS).await;
    for (number, &(statements, rows)) in EARLY_ENDS.iter().enumerate() {
        for answer in ["200", "400", "422", "500", "panic"] {
            let (key, runs) = (format!("{number} {answer}"), Arc::new(AtomicUsize::new(0)));
            let counter = Arc::clone(&runs);
            let app = ledger.app(move |run| {
                counter.fetch_add(1, SeqCst);
                async move {
                    let mut connection = run.tx.lock().await.unwrap();
                    for statement in statements.split("; ") {
                        let _swallowed = match statement {
                            "book" => book(&mut connection, &run.key).await,
                            sql => connection.execute(AssertSqlSafe(sql)).await.map(drop),
                        };
                    }
                    answer.parse::<StatusCode>().expect("the handler's own panic")
                }
            });
            assert_in_doubt(&app.layer(CatchPanicLayer::new()), &key, "outside the layer").await;
            let booked = ledger.database.count("bookings").await;
            assert_eq!((runs.load(SeqCst), booked), (1, rows), "{statements}, then {answer}");
            ledger.database.run("DELETE FROM bookings").await;
        }
    }
    ledger.assert_pool_is_clean().await;
}

async fn a_commit_by_hand_is_in_doubt_after_a_kill() {
    let ledger = Ledger::new(2).await;
    kill_when_ready(&ledger.database.url, "by hand");
    retry(&ledger.app(just_book), "a").await.assert_refused("in-doubt");
    assert_eq!(ledger.bookings().await, 1);
}

/// An application whose first run books, runs `sql`, and then loses its connection.
async fn cut_after(ledger: &Ledger, sql: &'static str) -> Router {
    let tap = Arc::new(Tap::before(&ledger.database.url).await);
    let store = SqlStore::new(Pool::connect_lazy(&tap.url).unwrap());
    let app = routes(move |run| {
        let tap = Arc::clone(&tap);
        async move {
            let response = run.book().await;
            if run.number > 0 {
                return response;
            }
            let mut connection = run.tx.lock().await.unwrap();
            connection.execute(sql).await.unwrap();
            let cut = tap.catch("SELECT 7").map(drop);
            tokio::join!(cut, connection.execute("SELECT 7")).1.unwrap_err();
            StatusCode::INTERNAL_SERVER_ERROR.into_response()
        }
    });
    app.layer(once(&store).build().unwrap())
}

async fn a_commit_by_hand_is_in_doubt_after_a_cut_connection() {
    let ledger = Ledger::new(1).await;
    let app = cut_after(&ledger, "COMMIT").await;
    assert_eq!(submit(&app, "a").await.status, 500);
    retry(&app, "a").await.assert_refused("in-doubt");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_cut_connection_alone_frees_the_key() {
    let ledger = Ledger::new(1).await;
    let app = cut_after(&ledger, "SELECT 1").await;
    let first = submit(&app, "a").await;
    assert_eq!((first.status.as_u16(), first.code()), (500, None));
    retry(&app, "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

/// An application whose first run books, has its transaction broken, and goes on with `rest`.
async fn after_an_abort<F>(ledger: &Ledger, rest: fn(Run) -> F) -> Router
where
    F: Future<Output = ()> + Send + 'static,
{
    let other = ledger.database.with_counters().await;
    ledger.app(move |run| {
        let other = other.clone();
        async move {
            let response = run.book().await;
            break_the_transaction(&mut run.tx.lock().await.unwrap(), &other).await;
            rest(run).await;
            response
        }
    })
}

/// sqlx loses count of the open transactions here, and comes to send a real `BEGIN` and `COMMIT`.
async fn a_failed_nested_begin_is_in_doubt() {
    let ledger = Ledger::new(1).await;
    let app = after_an_abort(&ledger, |run| async move {
        let mut connection = run.tx.lock().await.unwrap();
        // On MySQL a savepoint fails only when it meets the error of a statement that was queued.
        let mut nested = connection.begin().await;
        if let Ok(nested) = &mut nested {
            nested.execute("ROLLBACK").await.unwrap();
        }
        drop(nested);
        for _ in 0..5 {
            if let Ok(mut nested) = connection.begin().await
                && book(&mut nested, "later").await.is_ok()
                && nested.commit().await.is_ok()
            {
                break;
            }
        }
    });
    assert_in_doubt(&app.await, "a", "when a nested `begin` fails").await;
    assert_eq!(ledger.database.count("bookings WHERE request = 'a'").await, 0);
    ledger.assert_pool_is_clean().await;
}

/// MySQL commits the first write after the deadlock, and PostgreSQL the one after the `COMMIT`.
async fn a_commit_after_an_abort_is_in_doubt() {
    let ledger = Ledger::new(1).await;
    let app = after_an_abort(&ledger, |run| async move {
        let mut connection = run.tx.lock().await.unwrap();
        let _swallowed = book(&mut connection, "later").await;
        connection.execute("COMMIT").await.unwrap();
        let _swallowed = book(&mut connection, "later").await;
    });
    assert_in_doubt(&app.await, "a", "outside the layer").await;
    assert_eq!(ledger.bookings().await, 1);
}

/// The usual way to meet a deadlock: the handler returns the error, and drops its savepoints.
async fn an_abort_inside_a_savepoint_frees_the_key() {
    let ledger = Ledger::new(1).await;
    let other = ledger.database.with_counters().await;
    let app = ledger.app(move |run| {
        let other = other.clone();
        async move {
            let response = run.book().await;
            if run.number > 0 {
                return response;
            }
            let mut connection = run.tx.lock().await.unwrap();
            let mut outer = connection.begin().await.unwrap();
            break_the_transaction(&mut outer.begin().await.unwrap(), &other).await;
            StatusCode::INTERNAL_SERVER_ERROR.into_response()
        }
    });
    let first = submit(&app, "a").await;
    assert_eq!((first.status.as_u16(), first.code()), (500, None));
    submit(&app, "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
    ledger.assert_pool_is_clean().await;
}
