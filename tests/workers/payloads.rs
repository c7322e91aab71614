//! `Jobs::run_with`.

use std::collections::{BTreeMap, HashMap};
use std::io;

use serde::Serialize;
use serde_json::json;
use tower_once::store::{MemoryStore, Store};
use tower_once::{Attempt, JobError, JobFailure, Jobs, OnDoubt};

use crate::support::{AnyStore, Runs, builder, doubts, on_servers};

on_servers!(another_payload_is_refused, run_and_run_with_share_their_records);

type Job<T> = Result<T, JobFailure<io::Error>>;

async fn pay(
    jobs: &Jobs,
    runs: &Runs,
    key: &str,
    payload: &(impl Serialize + ?Sized),
) -> Result<usize, JobError<io::Error>> {
    let runs = runs.clone();
    Ok(jobs.run_with("payouts", key, payload, async move |_| Ok(runs.add())).await?.value)
}

async fn another_payload_is_refused(store: AnyStore) {
    let (jobs, runs) = (builder(store).build().unwrap(), Runs::default());
    assert_eq!(pay(&jobs, &runs, "m1", "pay 10").await.unwrap(), 1);
    let error = pay(&jobs, &runs, "m1", "pay 99").await.unwrap_err();
    assert!(matches!(error, JobError::KeyReused) && !error.should_requeue());
    assert_eq!((pay(&jobs, &runs, "m1", "pay 10").await.unwrap(), runs.count()), (1, 1));
}

async fn run_and_run_with_share_their_records(store: AnyStore) {
    let (jobs, runs) = (builder(store).build().unwrap(), Runs::default());
    let plain = async |_| Job::Ok(70_usize);
    jobs.run("payouts", "old", plain).await.unwrap();
    assert_eq!(pay(&jobs, &runs, "old", "pay 10").await.unwrap(), 70);
    pay(&jobs, &runs, "new", "pay 10").await.unwrap();
    assert_eq!((jobs.run("payouts", "new", plain).await.unwrap().value, runs.count()), (1, 1));
}

#[tokio::test]
async fn order_does_not_matter_and_every_digit_does() {
    #[derive(Serialize)]
    struct Reversed {
        z: f64,
        a: HashMap<u32, u32>,
    }
    let (jobs, runs) = (builder(MemoryStore::new()).build().unwrap(), Runs::default());
    let sorted: BTreeMap<_, _> = (0..50_u32).map(|number| (number, number)).collect();
    pay(&jobs, &runs, "map", &json!({"a": sorted, "z": 1})).await.unwrap();
    let reversed = Reversed { z: 1.0, a: sorted.into_iter().collect() };
    assert_eq!(pay(&jobs, &runs, "map", &reversed).await.unwrap(), 1);

    pay(&jobs, &runs, "large", &u128::MAX).await.unwrap();
    assert!(matches!(pay(&jobs, &runs, "large", &(u128::MAX - 1)).await, Err(JobError::KeyReused)));
    pay(&jobs, &runs, "list", &[1, 2]).await.unwrap();
    assert!(matches!(pay(&jobs, &runs, "list", &[2, 1]).await, Err(JobError::KeyReused)));
}

#[tokio::test]
async fn a_payload_that_json_cannot_hold_spends_no_key() {
    let (jobs, runs) = (builder(MemoryStore::new()).build().unwrap(), Runs::default());
    let error = pay(&jobs, &runs, "m1", &BTreeMap::from([((1, 2), 3)])).await.unwrap_err();
    assert!(matches!(error, JobError::PayloadInvalid(_)) && !error.should_requeue());
    assert_eq!(pay(&jobs, &runs, "m1", &3).await.unwrap(), 1);
}

#[tokio::test]
async fn the_downstream_id_survives_a_deploy_that_adds_the_payload() {
    let jobs = builder(MemoryStore::new()).on_doubt(OnDoubt::Rerun).build().unwrap();
    let job =
        async |attempt: Attempt| Job::<()>::Err(io::Error::other(attempt.downstream_id()).into());
    let id_of = |error| match error {
        JobError::<io::Error>::InDoubt { source: Some(id), .. } => id.to_string(),
        other => panic!("{other:?}"),
    };
    let first = id_of(jobs.run("payouts", "m1", job).await.unwrap_err());
    assert_eq!(id_of(jobs.run_with("payouts", "m1", &10, job).await.unwrap_err()), first);
    assert_eq!(doubts(&jobs).await[0].downstream_id(), Some(first));
}

/// The vector follows from the JSON digest in `docs/payloads.md`.
#[tokio::test]
async fn the_stored_digest_is_pinned() {
    #[derive(Serialize)]
    struct Payout {
        to: &'static str,
        cents: u128,
        rates: (f64, f64, f32, f64),
        note: Option<bool>,
    }
    let payout =
        Payout { to: "Zoë \"Z\"", cents: u128::MAX, rates: (1e21, -0.0, 0.1, 2.0), note: None };
    let store = MemoryStore::new();
    let jobs = builder(store.clone()).build().unwrap();
    pay(&jobs, &Runs::default(), "m1", &payout).await.unwrap();
    let record = store.read(jobs.record_id("payouts", "m1")).await.unwrap().unwrap();
    let digest = "2cbbf6a70a0fc301bcf82e3c782ad90d4eb40439d21ec5be9436092a4b575be4";
    assert!(hex::encode(record.value).contains(digest));
}
