//! The databases that can turn a commit down, for a constraint that is checked only then.

use sqlx::Executor;

use super::ledger::Ledger;
use crate::client::submit;

scenarios!(a_commit_that_is_turned_down_is_not_a_success);

async fn a_commit_that_is_turned_down_is_not_a_success() {
    let ledger = Ledger::new(1).await;
    let table = "CREATE TABLE parts \
        (id INT PRIMARY KEY, parent INT REFERENCES parts DEFERRABLE INITIALLY DEFERRED)";
    ledger.database.run(table).await;
    let app = ledger.app(|run| async move {
        if run.number == 0 {
            run.tx.lock().await.unwrap().execute("INSERT INTO parts VALUES (1, 2)").await.unwrap();
        }
        run.book().await
    });
    let first = submit(&app, "a").await;
    first.assert_refused("commit-refused");
    assert_eq!(first.status, 500);
    assert!(!first.body.contains("safe"), "{first:?}");
    assert!(first.cause.to_lowercase().contains("foreign key"), "{first:?}");
    assert_eq!(ledger.bookings().await, 0);

    submit(&app, "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
    ledger.assert_pool_is_clean().await;
}
