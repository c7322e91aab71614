//! Today's code opens the records that the released code wrote, and answers as that did.
//!
//! `scripts/release record` made the data. It stands for stores in production, so it is never
//! made anew to get this test to pass.
#![cfg(all(
    feature = "axum",
    feature = "redis",
    feature = "mysql",
    feature = "postgres",
    feature = "sqlite"
))]

#[allow(dead_code, reason = "the package in `tests/release` uses the rest")]
#[path = "release/common/mod.rs"]
mod common;

#[path = "release/common"]
mod today {
    use tower_once as once;
    pub mod app;
}

use common::cases::cases;
use common::handler::Handler;
use common::instance::Submit;
use common::place::{Kind, Place};
use common::snapshot::Snapshot;

async fn every_record_opens_whole(kind: Kind, data: &str) {
    let snapshot: Snapshot = serde_json::from_str(data).unwrap();
    let (place, cases) = (Place::start(kind).await, cases(kind));
    assert_eq!((snapshot.records.len(), snapshot.retries.len()), (cases.len(), cases.len()));
    snapshot.restore(&place).await;

    let handler = Handler::default();
    let app = today::app::VERSION.instance(&place, &handler).await;
    for case in cases {
        let released = &snapshot.retries[&case.name()];
        let submit = Submit::new(case.route, case.name(), released.token.clone());
        let reply = case.retry(&submit, &app, &handler, &place).await;
        assert_eq!(reply, released.reply, "{}", case.name());
    }
    // A free record looks like none, but a run under another id would have added a record.
    assert!(place.records().await.keys().eq(snapshot.records.keys()), "an id has changed");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis() {
    every_record_opens_whole(Kind::Redis, include_str!("release/data/redis.json")).await;
}

#[tokio::test]
#[ignore = "needs mariadbd"]
async fn mariadb() {
    every_record_opens_whole(Kind::MariaDb, include_str!("release/data/mariadb.json")).await;
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn postgres() {
    every_record_opens_whole(Kind::Postgres, include_str!("release/data/postgres.json")).await;
}

#[tokio::test]
async fn sqlite() {
    every_record_opens_whole(Kind::Sqlite, include_str!("release/data/sqlite.json")).await;
}
