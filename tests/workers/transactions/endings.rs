//! Every way in which a transactional job can end.

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tower_once::{Attempt, JobError, JobFailure};

use super::Db;
use super::ledger::{Job, Ledger, Ran, book, execute};
use crate::support::{builder, doubts};

mod test {
    use super::Ledger;

    scenario!(duplicates_write_one_row);
    scenario!(a_failure_rolls_back_and_frees_the_key);
    scenario!(an_effect_that_no_rollback_undoes_is_in_doubt);
    scenario!(a_commit_by_the_job_is_in_doubt);
    scenario!(a_downstream_id_fixes_the_payload);
}

fn assert_in_doubt(result: Ran) {
    assert!(matches!(result, Err(JobError::InDoubt { retry_after: None, .. })), "{result:?}");
}

async fn duplicates_write_one_row(ledger: Ledger) {
    for result in join_all((0..8).map(|_| ledger.deliver("m1"))).await {
        assert!(matches!(result, Ok(_) | Err(JobError::InFlight)), "{result:?}");
    }
    assert!(ledger.deliver("m1").await.unwrap().replayed);
    assert_eq!(ledger.rows().await, 1);
}

async fn a_failure_rolls_back_and_frees_the_key(ledger: Ledger) {
    let job = async |attempt: Attempt| -> Job {
        book(&attempt).await?;
        Ok(execute(&attempt, "SELECT * FROM missing").await?)
    };
    let failed = ledger.jobs.try_run("bookings", "m1", job).await;
    assert!(matches!(failed, Err(JobError::Failed(_))), "{failed:?}");

    let job = async |attempt: Attempt| -> Job {
        book(&attempt).await?;
        panic!("in the job")
    };
    AssertUnwindSafe(ledger.jobs.try_run("bookings", "m1", job)).catch_unwind().await.unwrap_err();

    let hasty = builder(ledger.store.clone()).transactional().max_run(Duration::from_millis(100));
    let job = async |attempt: Attempt| -> Job {
        attempt.tx::<Db>()?;
        pending().await
    };
    let stopped = hasty.build().unwrap().try_run("bookings", "m1", job).await;
    assert!(matches!(stopped, Err(JobError::StoreUnavailable(_))), "{stopped:?}");

    assert_eq!(ledger.rows().await, 0);
    assert!(!ledger.deliver("m1").await.unwrap().replayed);
    assert_eq!(ledger.rows().await, 1);
}

async fn an_effect_that_no_rollback_undoes_is_in_doubt(ledger: Ledger) {
    let job = async |attempt: Attempt| -> Job {
        if attempt.key() != Some("never took its tx") {
            book(&attempt).await?;
        }
        match attempt.key() {
            Some("stated") => return Err(JobFailure::Unknown("no answer").into()),
            Some("began") => attempt.effect_begins(),
            _ => {}
        }
        Err("no answer".into())
    };
    for key in ["never took its tx", "stated", "began"] {
        assert_in_doubt(ledger.jobs.try_run("bookings", key, job).await);
        assert_in_doubt(ledger.deliver(key).await);
    }
    assert_eq!((ledger.rows().await, doubts(&ledger.jobs).await.len()), (0, 3));
}

async fn a_commit_by_the_job_is_in_doubt(ledger: Ledger) {
    let job = async |attempt: Attempt| -> Job {
        book(&attempt).await?;
        execute(&attempt, "COMMIT").await?;
        match attempt.key() {
            Some("succeeds") => Ok(()),
            Some("fails") => Err("declined".into()),
            _ => Err(JobFailure::NoEffect("declined").into()),
        }
    };
    for key in ["succeeds", "fails", "denies it"] {
        assert_in_doubt(ledger.jobs.try_run("bookings", key, job).await);
        assert_in_doubt(ledger.deliver(key).await);
    }
    assert_eq!(ledger.rows().await, 3);
}

async fn a_downstream_id_fixes_the_payload(ledger: Ledger) {
    let deliver = |cents: u32, is_answered: bool| {
        ledger.jobs.try_run_with("bookings", "m1", &cents, async move |attempt: Attempt| -> Job {
            book(&attempt).await?;
            let id = attempt.downstream_id();
            if is_answered { Ok(()) } else { Err(id.into()) }
        })
    };
    assert!(matches!(deliver(100, false).await, Err(JobError::Failed(_))));
    assert!(matches!(deliver(101, true).await, Err(JobError::KeyReused)));
    deliver(100, true).await.unwrap();
    assert_eq!(ledger.rows().await, 1);
}
