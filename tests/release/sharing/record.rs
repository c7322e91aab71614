//! Writes `data/`, with the released code alone.

use std::collections::BTreeMap;
use std::path::Path;

use crate::OLD;
use crate::common::cases::{SHORT_LEASE, cases};
use crate::common::handler::Handler;
use crate::common::place::{Kind, Place};
use crate::common::snapshot::{Retry, Snapshot};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "replaces the test data"]
async fn what_the_release_writes() {
    for kind in [Kind::Redis, Kind::MariaDb, Kind::Postgres, Kind::Sqlite] {
        let snapshot = snapshot(&Place::start(kind).await).await;
        let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("data");
        let json = serde_json::to_string_pretty(&snapshot).unwrap() + "\n";
        std::fs::write(data.join(Snapshot::file_name(kind)), json).unwrap();
    }
}

async fn snapshot(place: &Place) -> Snapshot {
    let schema = (OLD.migrate)(place.clone()).await;
    let writer = OLD.instance(place, &Handler::default()).await;
    let mut left = Vec::new();
    for case in cases(place.kind) {
        left.push((case, case.leave(OLD, &writer, place).await));
    }
    tokio::time::sleep(2 * SHORT_LEASE).await;
    let (records, bookings) = (place.records().await, place.bookings().await);

    let handler = Handler::default();
    let reader = OLD.instance(place, &handler).await;
    let mut retries = BTreeMap::new();
    for (case, submit) in left {
        let reply = case.retry(&submit, &reader, &handler, place).await;
        retries.insert(case.name(), Retry { token: submit.token, reply });
    }
    Snapshot { schema, records, bookings, retries }
}
