use std::collections::BTreeMap;

use metrics::set_default_local_recorder;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use tokio::time::{sleep, timeout};
use tower_once::store::MemoryStore;
use tower_once::{Doubt, JobFailure, Jobs, LockLayer, OnStoreError, OnceLayer, Resolution, Scope};

use crate::{SECOND, builder, keyed, request, routes, send};

/// How each series has moved since the last call, by its name and the values of its labels. A
/// histogram moves by its number of samples.
fn moves(recorder: &DebuggingRecorder) -> BTreeMap<String, f64> {
    let series = recorder.snapshotter().snapshot().into_vec().into_iter();
    let moves = series.map(|(key, _, description, value)| {
        let name = key.key().name();
        assert!(description.is_some(), "{name} has no description");
        assert!(include_str!("../../docs/operations.md").contains(&format!("| `{name}` |")));
        let labels = key.key().labels().map(|label| format!(" {}", label.value()));
        let by = match value {
            DebugValue::Counter(count) => count as f64,
            DebugValue::Gauge(step) => step.into_inner(),
            DebugValue::Histogram(samples) => samples.len() as f64,
        };
        (name.strip_prefix("tower_once_").unwrap().to_owned() + &labels.collect::<String>(), by)
    });
    moves.collect()
}

/// Asserts that these series have moved, and no others.
#[track_caller]
fn assert_moved(recorder: &DebuggingRecorder, expected: &[(&str, i32)]) {
    let mut moved = moves(recorder);
    moved.retain(|_, by| *by != 0.0);
    assert_eq!(moved, expected.iter().map(|(name, by)| (name.to_string(), (*by).into())).collect());
}

#[tokio::test]
async fn what_alerts_watch_starts_at_zero() {
    let recorder = DebuggingRecorder::new();
    let _installed = set_default_local_recorder(&recorder);
    builder().0.build().unwrap();
    let series = moves(&recorder);
    for name in [
        "runs_in_doubt_total",
        "leases_lost_total",
        "decisions_total once in-doubt",
        "decisions_total job in-doubt",
        "decisions_total once bypass",
        "decisions_total lock store-unavailable",
    ] {
        assert_eq!(series.get(name), Some(&0.0), "{name}");
    }
}

#[tokio::test]
async fn decisions_and_store_calls_are_counted_under_labels_that_no_request_changes() {
    let recorder = DebuggingRecorder::new();
    let _installed = set_default_local_recorder(&recorder);
    let app = routes().layer(builder().0.build().unwrap());
    for user in 0..50 {
        for _ in 0..3 {
            let request = http::Request::post(format!("/ok?n={user}"));
            let request = request.header("cookie", format!("session={user}"));
            send(&app, request.header("idempotency-key", user)).await;
        }
    }
    send(&app, http::Request::post("/ok")).await;
    send(&app, http::Request::get("/ok")).await;
    assert_moved(
        &recorder,
        &[
            ("decisions_total once run", 50),
            ("decisions_total once replay", 100),
            ("decisions_total once scope-missing", 1),
            ("store_duration_seconds insert", 150),
            ("store_duration_seconds swap", 50),
        ],
    );
}

#[tokio::test]
async fn a_run_in_doubt_counts_once_and_each_refusal_counts_too() {
    let recorder = DebuggingRecorder::new();
    let _installed = set_default_local_recorder(&recorder);
    let app = routes().layer(builder().0.build().unwrap());
    for _ in 0..3 {
        send(&app, keyed("/broken")).await;
    }
    let moves = moves(&recorder);
    assert_eq!((moves["runs_in_doubt_total"], moves["decisions_total once in-doubt"]), (1.0, 2.0));
}

#[tokio::test]
async fn an_outage_counts_as_errors_and_as_refusals_or_bypasses() {
    let recorder = DebuggingRecorder::new();
    let _installed = set_default_local_recorder(&recorder);
    let (once, store) = builder();
    let once = once.build().unwrap();
    let bypassing = once.to_builder().on_store_error(OnStoreError::Bypass).build().unwrap();
    store.set_down(true);
    for once in [once, bypassing] {
        send(&routes().layer(once), keyed("/ok")).await;
    }
    assert_moved(
        &recorder,
        &[
            ("decisions_total once store-unavailable", 1),
            ("decisions_total once bypass", 1),
            ("store_duration_seconds insert", 2),
            ("store_errors_total insert", 2),
        ],
    );
}

#[tokio::test(start_paused = true)]
async fn a_lost_lease_counts_once() {
    let recorder = DebuggingRecorder::new();
    let _installed = set_default_local_recorder(&recorder);
    let (once, store) = builder();
    let app = routes().layer(once.build().unwrap());
    send(&app, keyed("/slow")).await;
    assert_eq!(moves(&recorder)["leases_lost_total"], 0.0);

    let outage = async {
        sleep(SECOND).await;
        store.set_down(true);
        sleep(45 * SECOND).await;
        store.set_down(false);
    };
    tokio::join!(send(&app, request("/slow")), outage);
    let moves = moves(&recorder);
    assert_eq!((moves["leases_lost_total"], moves["runs_in_doubt_total"]), (1.0, 0.0));
    assert!(moves["store_errors_total swap"] > 0.0);
}

#[tokio::test(start_paused = true)]
async fn the_gauges_rise_and_come_back() {
    let recorder = DebuggingRecorder::new();
    let _installed = set_default_local_recorder(&recorder);
    let once = builder().0.build().unwrap();
    let app = routes().layer(once.clone());
    let gauges = || {
        let moves = moves(&recorder);
        (moves["detached_tasks"], moves["waiters"])
    };
    let duplicate = |patience| timeout(patience, send(&app, request("/slow")));
    duplicate(SECOND).await.unwrap_err();
    let meanwhile = async {
        sleep(SECOND).await;
        gauges()
    };
    // One waiter leaves early, and one is refused when its wait is over.
    let (_, _, risen) = tokio::join!(duplicate(2 * SECOND), duplicate(20 * SECOND), meanwhile);
    assert_eq!(risen, (1.0, 2.0));
    once.drain().await;
    assert_eq!(gauges(), (-1.0, -2.0));
}

#[tokio::test(start_paused = true)]
async fn the_lock_and_jobs_count_under_their_own_names() {
    let recorder = DebuggingRecorder::new();
    let _installed = set_default_local_recorder(&recorder);
    let jobs = Jobs::builder(builder().1).build().unwrap();
    for key in ["k", "k", ""] {
        let _ = jobs.run("s", key, async |_| Ok::<_, JobFailure<()>>(())).await;
    }
    let lock = LockLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let app = routes().layer(lock);
    tokio::join!(send(&app, request("/slow")), send(&app, request("/slow")));

    let moves = moves(&recorder);
    for decision in ["job run", "job replay", "job key-missing", "lock run", "lock busy"] {
        assert_eq!(moves.get(&format!("decisions_total {decision}")), Some(&1.0), "{decision}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_sweep_counts_doubts_and_gives_the_age_of_the_oldest() {
    let recorder = DebuggingRecorder::new();
    let _installed = set_default_local_recorder(&recorder);
    let reconcile = async |doubt: Doubt| match doubt.key() {
        Some("paid") => Ok(Resolution::Done(http::Response::default())),
        Some("unpaid") => Ok(Resolution::NoEffect),
        _ => Err("cannot tell".into()),
    };
    let once = OnceLayer::builder(MemoryStore::new(), Scope::cookie("session"));
    let once = once.reconcile("charges", reconcile).build().unwrap();
    for key in ["paid", "unpaid", "unknown"] {
        send(&routes().layer(once.clone()), request("/broken").header("idempotency-key", key))
            .await;
    }
    sleep(100 * SECOND).await;
    moves(&recorder);

    once.sweep().await.unwrap();
    let mut moved = moves(&recorder);
    moved.retain(|name, by| *by != 0.0 && !name.starts_with("store_"));
    let expected = [
        ("doubts once charges", 1.0),
        ("doubts_found_total", 3.0),
        ("oldest_doubt_age_seconds once charges", 100.0),
        ("resolutions_total reconciler done", 1.0),
        ("resolutions_total reconciler failed", 1.0),
        ("resolutions_total reconciler no-effect", 1.0),
        ("sweeps_total ok", 1.0),
    ];
    assert_eq!(moved, expected.map(|(name, by)| (name.to_owned(), by)).into());

    let alerts = include_str!("../../docs/alerts.yml");
    let series = moves(&recorder);
    for watched in
        alerts.split("tower_once_").skip(1).filter_map(|rest| rest.split(['{', '[']).next())
    {
        assert!(series.keys().any(|name| name.split(' ').next() == Some(watched)), "{watched}");
    }
}
