//! A MySQL replica that runs the primary's statements again, as with `binlog_format=STATEMENT`.

use sqlx::{AssertSqlSafe, Executor};
use testbed::eventually;
use tower_once::store::{Store, Write};

use super::completions::{self, Call};
use super::database::Database;
use super::ledger::{Ledger, just_book, once, routes};
use super::stores::{HOUR, claim, id};
use super::{Server, bytes};
use crate::client::submit;

scenarios!(a_replica_holds_the_same_records_as_its_primary);

async fn a_replica_holds_the_same_records_as_its_primary() {
    let (primary, replica) = tokio::join!(
        Server::start_with_options(&[
            "--server-id=1",
            "--log-bin=log",
            "--binlog-format=STATEMENT"
        ]),
        // Each server creates its first database, and MySQL its accounts.
        Server::start_with_options(&["--server-id=2", "--slave-skip-errors=1007"]),
    );
    let (port, copy) = (primary.port(), Database::at(replica.url()));
    copy.run(&format!(
        "/*M! CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_USER = 'root', MASTER_PORT = {port} */ \
         /*!80023 CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_USER = 'root', \
         SOURCE_PORT = {port} */; START REPLICA"
    ))
    .await;

    let ledger = Ledger::within(Database::at(primary.url()), 2).await;
    submit(&ledger.app(just_book), "a").await.assert_booked("a");
    submit(&completions::app(&ledger, Call::book), "b").await.assert_booked("b");

    // The primary leaves locked rows alone, and the replica must too, where nobody locks them.
    for number in 0..3 {
        ledger.store.insert(claim(number, HOUR)).await.unwrap();
    }
    let row = |number| format!("id = {}", bytes(id(number).as_bytes()));
    let expire = |number| format!("UPDATE tower_once SET expires_at = 1 WHERE {}", row(number));
    ledger.database.run(&expire(1)).await;
    let mut holder = ledger.database.observer.begin().await.unwrap();
    for number in 0..2 {
        let lock = format!("SELECT value FROM tower_once WHERE {} FOR UPDATE", row(number));
        holder.execute(AssertSqlSafe(lock)).await.unwrap();
    }
    ledger.database.run(&expire(2)).await;
    let swap = ledger.store.swap(claim(0, HOUR).value, Write::new(id(0), "new".into(), HOUR));
    swap.await.unwrap_err();
    let purged = format!("tower_once WHERE {}", row(2));
    eventually("the purge runs", async || {
        (ledger.database.count(&purged).await == 0).then_some(())
    })
    .await;
    ledger.pool.close().await;
    holder.rollback().await.unwrap();

    ledger.database.run("CREATE TABLE last_statement (id INT)").await;
    let has_caught_up = async || copy.observer.execute("SELECT 1 FROM last_statement").await.ok();
    eventually("the replica catches up", has_caught_up).await;
    assert_eq!(records(&copy).await, records(&ledger.database).await);

    let promoted = routes(just_book).layer(once(&copy.store(2).await).build().unwrap());
    assert!(submit(&promoted, "a").await.is_replay && submit(&promoted, "b").await.is_replay);
    assert_eq!(copy.count("bookings").await, 2);
}

async fn records(database: &Database) -> Vec<(Vec<u8>, Vec<u8>, i64)> {
    let all = sqlx::query_as("SELECT id, value, expires_at FROM tower_once ORDER BY id");
    all.fetch_all(&database.observer).await.unwrap()
}
