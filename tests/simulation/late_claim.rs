//! A pause between a claim and its run, at each millisecond. Random schedules seldom hit it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use tower_once::Resolution;

use crate::handler::Ledger;
use crate::instance::{Answer, Instance};
use crate::world::{LEASE, World};

#[tokio::test(start_paused = true)]
async fn a_claim_that_outlived_its_lease_starts_no_run() {
    let mut resolved = 0;
    for millisecond in 0..16 {
        let world = World::new(0);
        let (records, runs) = (Arc::default(), Mutex::default());
        let ledger = Arc::new(Ledger { world: Arc::clone(&world), records, runs });
        let (paused, other) =
            (Instance::start(&ledger, 0, Some(0)), Instance::start(&ledger, 1, None));
        let meanwhile = async {
            sleep(Duration::from_millis(millisecond)).await;
            paused.process.pause(LEASE * 10);
            sleep(LEASE * 9).await;
            if ledger.runs.lock().is_empty()
                && let Answer::InDoubt(id) = other.send(0, "key").await
            {
                other.once.resolve(&id, Resolution::NoEffect).await.unwrap();
                assert!(matches!(other.send(0, "key").await, Answer::Success { .. }));
                resolved += 1;
            }
        };
        tokio::join!(paused.send(0, "key"), meanwhile);
        assert_eq!(world.history.lock().violations, [""; 0], "paused at {millisecond} ms");
    }
    assert!(resolved > 0, "no pause fell between the claim and the run");
}
