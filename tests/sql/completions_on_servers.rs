//! What only a server does to a `Completion`: isolation levels, and statements that stand alone.

use axum::response::IntoResponse;
use sqlx::{AssertSqlSafe, Executor};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tower_once::{Attempt, BoxError};

use super::STRICT_BEGINS;
use super::completions::{Call, app, jobs};
use super::ledger::{Gate, Ledger, PAST_THE_LEASE, book};
use crate::client::submit;

scenarios!(
    the_statement_fails_outside_a_transaction,
    a_snapshot_from_before_the_completion_was_taken_outlives_the_lease,
    distinct_keys_do_not_conflict_at_any_isolation_level,
);

async fn the_statement_fails_outside_a_transaction() {
    let ledger = Ledger::new(2).await;
    let app = app(&ledger, async |call| {
        let mut connection = call.pool.acquire().await?;
        let done = call.completion.with(call.booked()).await?;
        match call.number {
            0 => connection.execute(AssertSqlSafe(done.sql())).await.map(|_| ())?,
            1 | 2 => done.execute(&mut *connection).await?,
            _ => return call.book().await,
        }
        Ok(done.into_response())
    });
    if !super::detects_transactions(&ledger.database).await {
        return submit(&app, "a").await.assert_booked("a");
    }
    for _ in 0..3 {
        let reply = submit(&app, "a").await;
        assert!(reply.status == 500 && reply.body.contains("transaction"), "{reply:?}");
    }
    submit(&app, "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_snapshot_from_before_the_completion_was_taken_outlives_the_lease() {
    for begin in STRICT_BEGINS {
        let (ledger, gate) = (Ledger::new(2).await, Gate::new());
        let (pool, stop) = (ledger.database.pool(1), gate.clone());
        let job = async move |attempt: Attempt| {
            let mut tx = pool.begin_with(*begin).await?;
            tx.execute("SELECT COUNT(*) FROM bookings").await?;
            stop.pass().await;
            book(&mut tx, "a").await?;
            attempt.completion()?.with_value(())?.execute(&mut *tx).await?;
            Ok::<_, BoxError>(tx.commit().await?)
        };
        let (here, elsewhere) = (jobs(&ledger.store), jobs(&ledger.database.store(2).await));
        let first = tokio::spawn(async move { here.try_run("queue", "a", job).await });
        gate.wait_for_arrival().await;
        sleep(PAST_THE_LEASE).await;

        let duplicate = elsewhere.try_run("queue", "a", async |_| anyhow::Ok(())).await;
        assert!(matches!(duplicate, Err(tower_once::JobError::InFlight)), "{duplicate:?}");
        gate.open();
        first.await.unwrap().expect(begin);
        assert_eq!(ledger.bookings().await, 1);
    }
}

async fn distinct_keys_do_not_conflict_at_any_isolation_level() {
    for begin in STRICT_BEGINS {
        let ledger = Ledger::new(4).await;
        let app = app(&ledger, async |call: Call| {
            let mut tx = call.pool.begin_with(*begin).await?;
            book(&mut tx, &call.key).await?;
            call.completion.with(call.booked()).await?.execute(&mut *tx).await?;
            tx.commit().await?;
            Ok(call.booked().into_response())
        });
        let client = async |app, client: u8| {
            for key in (0..25).map(|number| format!("{client}-{number}")) {
                submit(&app, &key).await.assert_booked(&key);
            }
        };
        JoinSet::from_iter((0..8).map(|number| client(app.clone(), number))).join_all().await;
        assert_eq!(ledger.bookings().await, 200);
    }
}
