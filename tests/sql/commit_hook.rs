//! SQLite, which lets the store veto every commit but its own.

use http::StatusCode;
use sqlx::{Connection, Executor};

use super::break_the_transaction;
use super::endings::first_run_leaves_nothing;
use super::ledger::{Ledger, Run, book};
use crate::client::submit;

scenarios!(
    no_ending_by_hand_commits_anything,
    a_retry_loop_after_an_abort_commits_nothing,
    a_commit_past_the_veto_is_in_doubt,
);

async fn no_ending_by_hand_commits_anything() {
    for sql in ["COMMIT", "ROLLBACK", "ROLLBACK; BEGIN"] {
        let ending = move |run: Run| async move {
            let mut connection = run.tx.lock().await.unwrap();
            let _swallowed = connection.execute(sql).await;
            let _swallowed = book(&mut connection, "later").await;
            let _swallowed = connection.execute("COMMIT").await;
            run.booked()
        };
        assert_eq!(first_run_leaves_nothing(&Ledger::new(1).await, ending).await, 503, "{sql}");
    }
}

/// sqlx loses count of the open transactions here, and comes to send a real `BEGIN` and `COMMIT`.
async fn a_retry_loop_after_an_abort_commits_nothing() {
    let ledger = Ledger::new(1).await;
    let other = ledger.database.with_counters().await;
    let ending = move |run: Run| {
        let other = other.clone();
        async move {
            let mut connection = run.tx.lock().await.unwrap();
            break_the_transaction(&mut connection, &other).await;
            for _ in 0..5 {
                if let Ok(mut nested) = connection.begin().await
                    && book(&mut nested, "later").await.is_ok()
                {
                    let _swallowed = nested.commit().await;
                }
            }
            run.booked()
        }
    };
    assert_eq!(first_run_leaves_nothing(&ledger, ending).await, 503);
}

async fn a_commit_past_the_veto_is_in_doubt() {
    let ledger = Ledger::new(1).await;
    let app = ledger.app(|run| async move {
        run.book().await;
        let mut connection = run.tx.lock().await.unwrap();
        connection.lock_handle().await.unwrap().remove_commit_hook();
        connection.execute("COMMIT").await.unwrap();
        run.key.parse::<StatusCode>().unwrap()
    });
    for key in ["200", "200", "400", "400"] {
        submit(&app, key).await.assert_refused("in-doubt");
    }
    assert_eq!(ledger.bookings().await, 2);
    ledger.assert_pool_is_clean().await;
}
