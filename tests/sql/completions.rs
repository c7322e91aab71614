//! A handler that completes its record in a transaction of its own.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures_util::stream;
use http::StatusCode;
use sqlx::{AssertSqlSafe, Executor, Pool};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_once::store::Store;
use tower_once::{
    Attempt, BoxError, Completion, CompletionError, Identity, JobError, Jobs, LockLayer, Outcome,
    Scope, Tx, TxError,
};

use super::ledger::{Gate, Ledger, PAST_THE_LEASE, STORE_TIMEOUT, book, once};
use super::stores::HOUR;
use super::{Db, SqlStore};
use crate::client::{retry, submit};

scenarios!(
    each_form_of_the_statement_records_the_response,
    any_bytes_reach_the_statement_only_as_hexadecimal,
    a_committed_completion_stands_however_the_handler_ends,
    a_failure_without_a_commit_frees_the_key,
    a_success_without_a_commit_is_in_doubt,
    a_final_refusal_without_a_commit_is_replayed,
    the_statement_fails_once_its_run_has_ended,
    the_statement_fails_when_the_record_is_gone_or_another_runs,
    a_commit_that_comes_after_the_handler_is_waited_for,
    a_slow_handler_keeps_its_claim,
    a_lock_is_held_until_a_late_commit_has_landed,
    taking_both_a_tx_and_a_completion_is_an_error,
    a_layer_that_is_not_transactional_gives_no_completion,
    a_response_that_is_too_long_is_not_stored,
    a_double_click_gets_the_cookie,
    each_layer_of_a_store_gives_its_own_retention,
    a_job_completes_with_its_value,
    an_encrypted_record_is_completed,
);

/// One call of the handler.
pub struct Call {
    pub attempt: Attempt,
    pub completion: Completion,
    pub pool: Pool<Db>,
    pub key: String,
    /// How many calls came before it.
    pub number: usize,
}

impl Call {
    pub fn booked(&self) -> Response {
        format!("booked {}", self.key).into_response()
    }

    /// Books the request and runs the statement, in a transaction that it leaves open.
    pub async fn prepare(&self) -> Result<sqlx::Transaction<'static, Db>, BoxError> {
        let mut tx = self.pool.begin().await?;
        book(&mut tx, &self.key).await?;
        self.completion.with(self.booked()).await?.execute(&mut *tx).await?;
        Ok(tx)
    }

    pub async fn book(self) -> Result<Response, BoxError> {
        self.prepare().await?.commit().await?;
        Ok(self.booked())
    }
}

/// An error of the handler becomes a 500 with its text.
pub fn routes<F>(
    pool: Pool<Db>,
    handler: impl Fn(Call) -> F + Clone + Send + Sync + 'static,
) -> Router
where
    F: Future<Output = Result<Response, BoxError>> + Send + 'static,
{
    let calls = Arc::new(AtomicUsize::new(0));
    let handle = move |attempt: Attempt, completion: Completion, key: String| {
        let number = calls.fetch_add(1, SeqCst);
        let response = handler(Call { attempt, completion, pool, key, number });
        async {
            response.await.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
        }
    };
    Router::new().route("/", post(handle))
}

pub fn app<F>(
    ledger: &Ledger,
    handler: impl Fn(Call) -> F + Clone + Send + Sync + 'static,
) -> Router
where
    F: Future<Output = Result<Response, BoxError>> + Send + 'static,
{
    routes(ledger.database.pool(4), handler).layer(once(&ledger.store).build().unwrap())
}

async fn assert_replayed(ledger: &Ledger, key: &str) {
    let reply = retry(&app(ledger, Call::book), key).await;
    reply.assert_booked(key);
    assert!(reply.is_replay, "{key} ran again");
}

async fn each_form_of_the_statement_records_the_response() {
    let ledger = Ledger::new(2).await;
    let app = app(&ledger, async |call| {
        let mut tx = call.pool.begin().await?;
        book(&mut tx, &call.key).await?;
        let done = call.completion.with(call.booked()).await?;
        let prepared = sqlx::query(AssertSqlSafe(done.statement()));
        let prepared = done.parameters().into_iter().fold(prepared, |query, it| query.bind(it));
        match call.key.as_str() {
            "execute" => done.execute(&mut *tx).await?,
            "text" => tx.execute(AssertSqlSafe(done.sql())).await.map(|_| ())?,
            _ => tx.execute(prepared).await.map(|_| ())?,
        }
        tx.commit().await?;
        Ok(done.into_response())
    });
    for key in ["execute", "text", "parameters"] {
        let first = submit(&app, key).await;
        first.assert_booked(key);
        assert!(!first.is_replay);
        assert_replayed(&ledger, key).await;
    }
    assert_eq!(ledger.bookings().await, 3);
}

async fn any_bytes_reach_the_statement_only_as_hexadecimal() {
    const BODY: &str = "needle'); DROP TABLE bookings; -- \0 \\ \" $1 ? ?3 */ é";
    let ledger = Ledger::new(2).await;
    let app = app(&ledger, async |call| {
        let mut tx = call.pool.begin().await?;
        let done = call.completion.with(BODY.into_response()).await?;
        assert!(!done.sql().contains("needle") && done.sql().contains(&hex::encode(BODY)));
        assert!(!format!("{done:?} {}", done.statement()).contains("needle"));
        tx.execute(AssertSqlSafe(done.sql())).await?;
        tx.commit().await?;
        Ok(done.into_response())
    });
    for is_replay in [false, true] {
        let reply = submit(&app, "needle").await;
        assert_eq!((&*reply.body, reply.is_replay), (BODY, is_replay));
    }
}

async fn a_committed_completion_stands_however_the_handler_ends() {
    let ledger = Ledger::new(2).await;
    let app = app(&ledger, async |call| {
        call.prepare().await?.commit().await?;
        match call.key.as_str() {
            "panic" => panic!("after the commit"),
            "refusal" => Ok(StatusCode::BAD_REQUEST.into_response()),
            "no-effect" => Ok((Outcome::Failed, StatusCode::BAD_GATEWAY).into_response()),
            "unknown" => Ok((Outcome::Unknown, StatusCode::BAD_GATEWAY).into_response()),
            _ => Err("after the commit".into()),
        }
    });
    for key in ["panic", "refusal", "no-effect", "unknown", "error"] {
        submit(&app, key).await.assert_booked(key);
        assert_replayed(&ledger, key).await;
    }
    assert_eq!(ledger.bookings().await, 5);
}

async fn a_failure_without_a_commit_frees_the_key() {
    let ledger = Ledger::new(2).await;
    let app = app(&ledger, async |call| match call.number {
        0 => Err("before the statement".into()),
        1 => call.prepare().await.and(Err("after the statement".into())),
        _ => call.book().await,
    });
    assert_eq!(submit(&app, "a").await.body, "before the statement");
    assert_eq!(submit(&app, "a").await.body, "after the statement");
    submit(&app, "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_success_without_a_commit_is_in_doubt() {
    let ledger = Ledger::new(2).await;
    let app = app(&ledger, async |call| {
        match call.key.as_str() {
            "no-statement" => book(&mut *call.pool.acquire().await?, &call.key).await?,
            _ => call.prepare().await?.rollback().await?,
        }
        Ok(call.booked())
    });
    for key in ["no-statement", "no-commit"].repeat(2) {
        submit(&app, key).await.assert_refused("in-doubt");
    }
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_final_refusal_without_a_commit_is_replayed() {
    let ledger = Ledger::new(2).await;
    let routes = routes(ledger.database.pool(1), async |call| {
        call.prepare().await?.rollback().await?;
        Ok(StatusCode::PAYMENT_REQUIRED.into_response())
    });
    let once = once(&ledger.store).final_refusals([402]);
    let app = routes.layer(once.build().unwrap());
    for is_replay in [false, true] {
        let reply = submit(&app, "a").await;
        assert_eq!((reply.status.as_u16(), reply.is_replay), (402, is_replay));
    }
    assert_eq!(ledger.bookings().await, 0);
}

async fn the_statement_fails_once_its_run_has_ended() {
    let (ledger, kept) = (Ledger::new(2).await, Arc::new(Mutex::new(None)));
    let keep = Arc::clone(&kept);
    let app = app(&ledger, move |call| {
        let keep = Arc::clone(&keep);
        async move {
            let done = call.completion.with(call.booked()).await?;
            *keep.lock().unwrap() = Some((done.sql().to_owned(), call.completion.clone()));
            match call.key.as_str() {
                "done" => call.book().await,
                "in-doubt" => Ok(call.booked()),
                _ => Err("it fails".into()),
            }
        }
    });
    // Each of these records still names the run as its owner.
    for key in ["free", "in-doubt", "done"] {
        submit(&app, key).await;
        let (sql, completion) = kept.lock().unwrap().take().unwrap();
        let mut tx = ledger.database.observer.begin().await.unwrap();
        assert!(tx.execute(AssertSqlSafe(sql)).await.is_err(), "{key}");
        tx.rollback().await.unwrap();
        let late = completion.with(().into_response()).await;
        assert!(matches!(late, Err(CompletionError::Ended)), "{late:?}");
    }
}

async fn the_statement_fails_when_the_record_is_gone_or_another_runs() {
    for is_rerun in [false, true] {
        let (ledger, gates) = (Ledger::new(2).await, [Gate::new(), Gate::new()]);
        let stops = gates.clone();
        let routes = routes(ledger.database.pool(2), move |call| {
            let gate = stops[call.number].clone();
            async move {
                gate.pass().await;
                call.book().await
            }
        });
        let [app, other] = [ledger.store.clone(), ledger.database.store(2).await]
            .map(|store| routes.clone().layer(once(&store).build().unwrap()));
        let first = tokio::spawn(submit(&app, "a"));
        gates[0].wait_for_arrival().await;
        ledger.database.run("DELETE FROM tower_once").await;
        let second = is_rerun.then(|| tokio::spawn(submit(&other, "a")));
        if is_rerun {
            gates[1].wait_for_arrival().await;
        }
        gates[0].open();
        assert_eq!((first.await.unwrap().status.as_u16(), ledger.bookings().await), (500, 0));

        gates[1].open();
        match second {
            Some(second) => second.await.unwrap().assert_booked("a"),
            None => submit(&app, "a").await.assert_booked("a"),
        }
        assert_eq!(ledger.bookings().await, 1);
    }
}

/// A handler that fails while a task of its own holds the transaction, and commits it past `gate`.
fn committing_late(ledger: &Ledger, gate: &Gate) -> Router {
    let gate = gate.clone();
    routes(ledger.database.pool(1), move |call| {
        let gate = gate.clone();
        async move {
            let tx = call.prepare().await?;
            tokio::spawn(async move {
                gate.pass().await;
                tx.commit().await
            });
            Ok(StatusCode::BAD_REQUEST.into_response())
        }
    })
}

async fn a_commit_that_comes_after_the_handler_is_waited_for() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let app = committing_late(&ledger, &gate).layer(once(&ledger.store).build().unwrap());
    // The store gives up on the locked row after a few seconds.
    submit(&app, "a").await.assert_refused("store-unavailable");
    gate.open();
    assert_replayed(&ledger, "a").await;
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_slow_handler_keeps_its_claim() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let stop = gate.clone();
    let app = app(&ledger, move |call| {
        let gate = stop.clone();
        async move {
            let mut tx = call.pool.begin().await?;
            tx.execute("SELECT COUNT(*) FROM bookings").await?;
            gate.pass().await;
            book(&mut tx, &call.key).await?;
            call.completion.with(call.booked()).await?.execute(&mut *tx).await?;
            tx.commit().await?;
            Ok(call.booked())
        }
    });
    let first = tokio::spawn(submit(&app, "a"));
    gate.wait_for_arrival().await;
    sleep(PAST_THE_LEASE).await;
    submit(&self::app(&ledger, Call::book), "a").await.assert_refused("in-flight");
    gate.open();
    first.await.unwrap().assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_lock_is_held_until_a_late_commit_has_landed() {
    for is_inside in [false, true] {
        let (ledger, gate) = (Ledger::new(2).await, Gate::new());
        let lock =
            LockLayer::builder(tower_once::store::MemoryStore::new(), Scope::header("x-user"));
        let lock = lock.name("book").wait(Duration::ZERO).build().unwrap();
        let (app, once) = (committing_late(&ledger, &gate), once(&ledger.store).build().unwrap());
        let app = match is_inside {
            true => app.layer(lock.clone()).layer(once),
            false => app.layer(once).layer(lock.clone()),
        };
        submit(&app, "a").await.assert_refused("store-unavailable");

        let other = Router::new().route("/", post(async || ())).layer(lock);
        submit(&other, "b").await.assert_refused("busy");
        gate.open();
        let is_released = async || (submit(&other, "b").await.status == 200).then_some(());
        testbed::eventually("the lock is released", is_released).await;
        assert_eq!(ledger.bookings().await, 1);
    }
}

async fn taking_both_a_tx_and_a_completion_is_an_error() {
    let ledger = Ledger::new(2).await;
    let after_completion = app(&ledger, async |call| {
        assert!(matches!(call.attempt.tx::<Db>(), Err(TxError::CompletionTaken)));
        call.book().await
    });
    submit(&after_completion, "a").await.assert_booked("a");

    let after_tx = Router::new().route("/", post(async |_: Tx<Db>, _: Completion| "it ran"));
    let reply = submit(&after_tx.layer(once(&ledger.store).build().unwrap()), "b").await;
    assert!(reply.status == 500 && reply.cause.contains("only one of"), "{reply:?}");
}

async fn a_layer_that_is_not_transactional_gives_no_completion() {
    let ledger = Ledger::new(2).await;
    let once = once(&ledger.store).non_transactional().build().unwrap();
    let reply = submit(&routes(ledger.database.pool(1), Call::book).layer(once), "a").await;
    assert!(reply.status == 500 && reply.cause.contains("`.transactional()`"), "{reply:?}");
    assert_eq!(ledger.bookings().await, 0);
}

async fn a_response_that_is_too_long_is_not_stored() {
    let ledger = Ledger::new(2).await;
    let routes = routes(ledger.database.pool(1), async |call| {
        let chunk = Bytes::from(vec![b'x'; 100]);
        let body = match call.key.as_str() {
            "sized" => Body::from(chunk),
            _ => Body::from_stream(stream::repeat(Ok::<_, std::convert::Infallible>(chunk))),
        };
        let mut tx = call.pool.begin().await?;
        book(&mut tx, &call.key).await?;
        let done = call.completion.with(Response::new(body)).await?;
        done.execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(done.into_response())
    });
    let app = routes.layer(once(&ledger.store).max_response_body(10).build().unwrap());
    assert_eq!(submit(&app, "sized").await.body.len(), 100);
    submit(&app, "sized").await.assert_refused("duplicate");
    assert!(submit(&app, "endless").await.body.contains("max_response_body"));
    assert_eq!(ledger.bookings().await, 1);
}

/// The cookie is a write of its own, which on SQLite has to wait for the transaction's end.
async fn a_double_click_gets_the_cookie() {
    const COOKIE: [(&str, &str); 1] = [("set-cookie", "session=1")];
    let ledger = Ledger::new(2).await;
    let with_tx = super::ledger::routes(async |run| (COOKIE, run.book().await));
    let with_completion = routes(ledger.database.pool(1), async |call| {
        let mut tx = call.pool.begin().await?;
        book(&mut tx, &call.key).await?;
        let done = call.completion.with((COOKIE, call.booked()).into_response()).await?;
        done.execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(done.into_response())
    });
    for (body, routes) in [("tx", with_tx), ("completion", with_completion)] {
        let once = once(&ledger.store).identity(Identity::Content).wait(STORE_TIMEOUT);
        let app = routes.layer(once.build().unwrap());
        let click = || {
            let request = http::Request::post("/").header("x-user", "user");
            app.clone().oneshot(request.body(Body::from(body)).unwrap())
        };
        for response in <[_; 2]>::from(tokio::join!(click(), click())) {
            let cookie = response.unwrap().headers().get("set-cookie").cloned();
            assert!(cookie.is_some_and(|cookie| cookie == "session=1"), "{body}");
        }
    }
    assert_eq!(ledger.bookings().await, 2);
}

pub fn jobs(store: &SqlStore) -> Jobs {
    Jobs::builder(store.clone()).transactional().store_timeout(STORE_TIMEOUT).build().unwrap()
}

/// A keyless record's age is worked out from its expiry, so it must not keep that of its claim.
async fn each_layer_of_a_store_gives_its_own_retention() {
    let ledger = Ledger::new(2).await;
    let keyed = |retention| (once(&ledger.store).retention(retention), retention, retention / 1000);
    let keyless = once(&ledger.store).identity(Identity::Content).window(3 * HOUR);
    for (builder, retention, slack) in
        [keyed(HOUR), keyed(2 * HOUR), (keyless, 3 * HOUR, Duration::ZERO)]
    {
        let id = Arc::new(Mutex::new(None));
        let noted = Arc::clone(&id);
        let app = routes(ledger.database.pool(1), move |call| {
            *noted.lock().unwrap() = Some(call.attempt.record_id());
            call.book()
        });
        let key = retention.as_secs().to_string();
        submit(&app.layer(builder.build().unwrap()), &key).await.assert_booked(&key);
        let id = id.lock().unwrap().unwrap();
        let left = ledger.store.read(id).await.unwrap().unwrap().ttl;
        assert!(
            (retention - HOUR / 2..=retention + slack).contains(&left),
            "{left:?} of {retention:?}"
        );
    }
}

async fn a_job_completes_with_its_value() {
    let ledger = Ledger::new(2).await;
    let (jobs, pool) = (jobs(&ledger.store), ledger.database.pool(1));
    let run = async |key: &'static str| {
        let pool = pool.clone();
        let job = async move |attempt: Attempt| {
            let mut tx = pool.begin().await?;
            book(&mut tx, key).await?;
            let done = attempt.completion()?.with_value(7_u32)?;
            done.execute(&mut *tx).await?;
            if key != "no-commit" {
                tx.commit().await?;
            }
            if key == "fails" {
                Err(BoxError::from("after the commit"))
            } else {
                Ok(done.into_value())
            }
        };
        jobs.try_run("queue", key, job).await
    };
    for key in ["succeeds", "fails"].repeat(2) {
        assert_eq!(run(key).await.unwrap().value, 7, "{key}");
    }
    assert!(matches!(run("no-commit").await, Err(JobError::InDoubt { .. })));
    assert_eq!(ledger.bookings().await, 2);
}

async fn an_encrypted_record_is_completed() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let stop = gate.clone();
    let routes = routes(ledger.database.pool(1), move |call| {
        let gate = stop.clone();
        async move {
            gate.pass().await;
            let done = call.completion.with(call.booked()).await?;
            assert!(!done.sql().contains(&hex::encode("booked")));
            call.book().await?;
            Err("after the commit".into())
        }
    });
    let keyring = tower_once::Keyring::new([7; 32]);
    let app = routes.layer(once(&ledger.store).encrypt(keyring).build().unwrap());
    let first = tokio::spawn(submit(&app, "a"));
    gate.wait_for_arrival().await;
    sleep(PAST_THE_LEASE).await;
    submit(&app, "a").await.assert_refused("in-flight");
    gate.open();
    first.await.unwrap().assert_booked("a");
    submit(&app, "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}
