//! What a run under way can rely on, when Redis is full or cut off from its replicas.

use std::io;
use std::sync::Arc;

use testbed::Redis;
use tokio::time::timeout;
use tower_once::{AnyFailure, Attempt, Jobs};

use crate::groups::patient;
use crate::kit::SECOND;
use crate::support::{PATIENT, connect};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_full_server_stores_the_steps_and_the_end_of_a_run() {
    let redis = Arc::new(Redis::start().await);
    let jobs = Jobs::builder(connect(redis.url()).await).store_timeout(PATIENT).resumable();
    let jobs = jobs.build().unwrap();
    let job = async move |attempt: Attempt| -> Result<u8, AnyFailure> {
        let charge = attempt.steps().step("charge").run(async |_| io::Result::Ok(1)).await?;
        redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
        let receipt = attempt.steps().step("receipt").run(async |_| io::Result::Ok(2)).await?;
        Ok(charge + receipt)
    };
    for is_replay in [false, true] {
        let paid = jobs.try_run("payments", "m1", job.clone()).await.unwrap();
        assert_eq!((paid.value, paid.replayed), (3, is_replay));
    }
    assert!(jobs.try_run("payments", "m2", job.clone()).await.unwrap_err().should_requeue());
}

/// Runs a job for three leases after the replica has gone its own way, or has not.
async fn loses_its_lease(is_cut_off: bool) -> bool {
    let primary = Redis::start().await;
    let replica = Arc::new(primary.replica().await);
    let store = patient(1).connect(primary.url()).await.unwrap();
    let jobs = Jobs::builder(store).store_timeout(PATIENT).lease(3 * SECOND).build().unwrap();
    let promoted = Arc::clone(&replica);
    let job = async move |attempt: Attempt| {
        if is_cut_off {
            promoted.run(&["REPLICAOF", "NO", "ONE"]).await;
        }
        io::Result::Ok(timeout(9 * SECOND, attempt.lease_lost()).await.is_ok())
    };
    jobs.try_run("payments", "m1", job).await.unwrap().value
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_renewal_counts_only_once_the_replicas_have_it() {
    assert_eq!(tokio::join!(loses_its_lease(true), loses_its_lease(false)), (true, false));
}
