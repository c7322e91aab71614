//! Writes the newest folder in `data/`, with the released code alone.

use std::collections::BTreeMap;
use std::path::Path;

use crate::OLD;
use crate::common::cases::{Case, State, cases, leave};
use crate::common::instance::Setup;
use crate::common::place::{Kind, Place};
use crate::common::snapshot::{Retry, Snapshot};

const FOLDER: &str = "data/format-2";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "replaces the test data"]
async fn what_the_release_writes() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(FOLDER);
    std::fs::create_dir_all(&folder).unwrap();
    for kind in [Kind::Redis, Kind::MariaDb, Kind::Postgres, Kind::Sqlite] {
        let snapshot = snapshot(&Place::start(kind).await).await;
        let json = serde_json::to_string_pretty(&snapshot).unwrap() + "\n";
        std::fs::write(folder.join(Snapshot::file_name(kind)), json).unwrap();
    }
}

/// The release stores nothing for an extra, so a replay and a resumed run are enough of those.
fn is_kept(case: &Case) -> bool {
    let is_enough = matches!(case.state, State::Done | State::StepFinished);
    case.target.extra.is_none() || (is_enough && !case.target.is_encrypted)
}

async fn snapshot(place: &Place) -> Snapshot {
    let schema = (OLD.migrate)(place.clone()).await;
    let writer = OLD.instance(place, Setup::Usual).await;
    let left = leave(&writer, cases(place.kind).into_iter().filter(is_kept)).await;
    let (records, bookings) = (place.records().await, place.bookings().await);
    let doubts = (OLD.doubts)(place.clone()).await;

    let reader = OLD.instance(place, Setup::Usual).await;
    let mut retries = BTreeMap::new();
    for left in left {
        let reply = left.retry(&reader).await;
        retries.insert(left.case.name(), Retry { token: left.submit.token, reply });
    }
    Snapshot { schema, records, bookings, doubts, retries }
}
