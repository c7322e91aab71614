//! Users of a server: their privileges and passwords, and a server that stops taking their writes.

use sqlx::pool::PoolOptions;
use sqlx::{Executor, Pool};
use testbed::eventually;
use tokio::task::JoinSet;
use tower_once::store::{Store, StoreErrorKind, Written};

use super::database::Database;
use super::ledger::{Ledger, book, just_book, once, routes};
use super::stores::{HOUR, claim, id};
use super::{DEMOTE, Db, PASSWORD_IS, Server, SqlStore};
use crate::client::{retry, submit};

scenarios!(
    a_missing_privilege_is_named_at_start_up,
    a_new_password_needs_no_restart,
    connections_to_a_demoted_server_leave_the_pool,
);

/// A server of its own, whose user `app` has the password `first` and can book.
async fn server_with_a_user() -> (Server, Ledger) {
    let server = Server::start_with_accounts().await;
    let ledger = Ledger::within(Database::at(server.url()), 1).await;
    ledger.database.run(&format!("CREATE USER app {PASSWORD_IS} 'first'")).await;
    ledger.database.run("GRANT INSERT ON bookings TO app").await;
    (server, ledger)
}

fn url_of_the_user(ledger: &Ledger, password: &str) -> String {
    let (scheme, rest) = ledger.database.url.split_once("://").unwrap();
    format!("{scheme}://app:{password}@{}", rest.split_once('@').unwrap().1)
}

async fn pool_of_the_user(ledger: &Ledger, connections: u32) -> Pool<Db> {
    ledger.database.run("GRANT SELECT, INSERT, UPDATE, DELETE ON tower_once TO app").await;
    let options = PoolOptions::new().max_connections(connections);
    options.connect_lazy(&url_of_the_user(ledger, "first")).unwrap()
}

async fn a_missing_privilege_is_named_at_start_up() {
    let (_server, ledger) = server_with_a_user().await;
    let store = SqlStore::new(Pool::connect_lazy(&url_of_the_user(&ledger, "first")).unwrap());
    for privilege in ["SELECT", "INSERT", "UPDATE", "DELETE"] {
        let error = store.migrate().await.unwrap_err();
        let wanted = format!(
            "lacks the privilege {privilege} for `tower_once`: \
             grant this user SELECT, INSERT, UPDATE and DELETE on `tower_once`"
        );
        assert!(error.to_string().ends_with(&wanted), "{error:?}");
        ledger.database.run(&format!("GRANT {privilege} ON tower_once TO app")).await;
    }
    store.migrate().await.unwrap();
    assert_eq!(ledger.database.count("tower_once").await, 0);
    submit(&routes(just_book).layer(once(&store).build().unwrap()), "a").await.assert_booked("a");

    // MySQL tells of a missing table only those who have a privilege to it.
    let absent = store.with_table("absent").unwrap();
    ledger.database.run(&absent.schema()).await;
    ledger.database.run("GRANT SELECT ON absent TO app; DROP TABLE absent").await;
    let error = absent.migrate().await.unwrap_err();
    assert!(error.to_string().contains("lacks the privilege CREATE for `absent`"), "{error:?}");
}

async fn a_new_password_needs_no_restart() {
    let (_server, ledger) = server_with_a_user().await;
    let pool = pool_of_the_user(&ledger, 1).await;
    let store = SqlStore::new(pool.clone());
    assert_eq!(store.insert(claim(0, HOUR)).await.unwrap(), Written::Applied);

    ledger.database.run(&format!("ALTER USER app {PASSWORD_IS} 'second'")).await;
    pool.acquire().await.unwrap().close().await.unwrap();
    assert_eq!(store.read(id(0)).await.unwrap_err().kind(), StoreErrorKind::Refused);
    pool.set_connect_options(url_of_the_user(&ledger, "second").parse().unwrap());
    assert!(store.read(id(0)).await.unwrap().is_some());
}

async fn connections_to_a_demoted_server_leave_the_pool() {
    let ((_server, old), new) = (server_with_a_user().await, Ledger::new(1).await);
    let pool = pool_of_the_user(&old, 3).await;
    let store = SqlStore::new(pool.clone());
    let mut connections = Vec::new();
    for _ in 0..3 {
        connections.push(pool.acquire().await.unwrap());
    }
    for statement in DEMOTE {
        old.database.observer.execute(*statement).await.unwrap();
    }
    for connection in &mut connections {
        while book(connection, "before the demotion").await.is_ok() {
            tokio::task::yield_now().await;
        }
    }
    let another = SqlStore::new(pool_with_the_same_options(&pool));
    let error = another.migrate().await.unwrap_err();
    assert!(error.to_string().contains("is read-only"), "{error:?}");

    // As when the database's name comes to stand for the new primary.
    pool.set_connect_options(new.database.url.parse().unwrap());
    drop(connections);
    eventually("the pool has them back", async || (pool.num_idle() == 3).then_some(())).await;
    let app = routes(just_book).layer(once(&store).build().unwrap());
    let mut refusals = 0;
    for key in (0..20).map(|key| key.to_string()) {
        refusals += usize::from(submit(&app, &key).await.status != 200);
    }
    assert!((1..=3).contains(&refusals), "{refusals} refusals");
    let retries = (0..20).map(|key| (app.clone(), key.to_string()));
    let retries =
        retries.map(|(app, key)| async move { retry(&app, &key).await.assert_booked(&key) });
    JoinSet::from_iter(retries).join_all().await;
    assert_eq!(new.bookings().await, 20);
}

fn pool_with_the_same_options(pool: &Pool<Db>) -> Pool<Db> {
    Pool::connect_lazy_with((*pool.connect_options()).clone())
}
