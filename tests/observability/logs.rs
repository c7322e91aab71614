use std::io;

use http::Request;
use tokio::time::{sleep, timeout};
use tower_once::store::MemoryStore;
use tower_once::{
    Attempt, Identity, JobFailure, Jobs, LockLayer, OnStoreError, Rejection, Resolution, Scope,
};
use tracing::{Instrument, info_span};

use crate::{LOG, SECOND, SECRET, builder, keyed, request, routes, send};

fn log() -> String {
    LOG.with_borrow(|log| String::from_utf8(log.clone()).unwrap())
}

fn line_with(text: &str) -> String {
    let log = log();
    let line = log.lines().find(|line| line.contains(text));
    line.unwrap_or_else(|| panic!("no {text:?} in:\n{log}")).trim().to_owned()
}

/// The span as the log shows it, for the run whose `Attempt` is printed in `line`.
fn span_of_run(layer: &str, line: &str) -> String {
    let id = &line.split_once("RecordId(").unwrap().1[..64];
    format!(r#"outer:tower_once{{layer="{layer}" record_id={id} decision="run"}}"#)
}

#[tokio::test(start_paused = true)]
async fn a_detached_run_keeps_its_span_and_so_do_its_renewals() {
    let (once, store) = builder();
    let once = once.build().unwrap();
    let app = routes().layer(once.clone());
    timeout(SECOND, send(&app, keyed("/slow"))).instrument(info_span!("outer")).await.unwrap_err();
    store.set_down(true);
    sleep(10 * SECOND).await;
    store.set_down(false);
    once.drain().await;

    let done = line_with("slow is done");
    let span = span_of_run("once", &done);
    assert!(done.contains(&span), "{done}");
    assert!(line_with("a renewal failed").starts_with(&format!("WARN {span}")), "{}", log());
}

#[tokio::test(start_paused = true)]
async fn a_detached_lock_and_job_keep_their_spans() {
    let jobs = Jobs::builder(builder().1).build().unwrap();
    let job = async |attempt: Attempt| {
        sleep(60 * SECOND).await;
        tracing::info!("the job is done with {attempt:?}");
        Ok::<_, JobFailure<io::Error>>(())
    };
    let lock = LockLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let app = routes().layer(lock.clone());
    let both = async { tokio::join!(jobs.run("s", "k", job), send(&app, request("/slow"))) };
    timeout(SECOND, both).instrument(info_span!("outer")).await.unwrap_err();
    tokio::join!(jobs.drain(), lock.drain());

    for (layer, text) in [("job", "the job is done"), ("lock", "slow is done")] {
        let line = line_with(text);
        assert!(line.contains(&span_of_run(layer, &line)), "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_log_follows_a_record_from_doubt_to_its_resolution() {
    let once = builder().0.build().unwrap();
    let app = routes().layer(once.clone());
    send(&app, keyed("/broken")).await;
    let refused = send(&app, keyed("/broken")).await;
    let id = refused.extensions().get::<Rejection>().unwrap().record_id().unwrap();
    sleep(31 * SECOND).await;
    once.resolve(&id, Resolution::NoEffect).await.unwrap();

    for (level, text) in [
        ("INFO", "broken is done"),
        ("ERROR", "the run ended in doubt"),
        ("WARN", "refused a request that is in doubt"),
        ("DEBUG", r#"decided decision="in-doubt""#),
        ("INFO", "the record was resolved"),
    ] {
        let line = line_with(text);
        assert!(line.starts_with(level) && line.contains(&format!("record_id={id}")), "{line}");
    }
}

#[tokio::test]
async fn a_submit_under_a_second_host_name_is_logged_with_both_fixes() {
    let app = routes().layer(builder().0.build().unwrap());
    for host in ["a.example", "b.example"] {
        send(&app, keyed("/broken").header("host", host)).await;
    }
    let line = line_with("another host name");
    assert!(line.contains("Scope::host()") && line.contains("any_host()"), "{line}");
}

#[tokio::test(start_paused = true)]
async fn nothing_that_a_client_sent_or_got_reaches_the_log() {
    let (once, store) = builder();
    let once = once.build().unwrap();
    let lock = LockLayer::builder(MemoryStore::new(), Scope::cookie("session")).build().unwrap();
    let app = routes().layer(lock).layer(once.clone());
    let layered = |builder: tower_once::OnceBuilder| routes().layer(builder.build().unwrap());
    let forms = layered(once.to_builder().identity(Identity::Token));
    let (head, ()) = request("/").body(()).unwrap().into_parts();
    let token = once.issue_token(&head).await.unwrap();
    tracing::info!(?token, ?once, "printed for debugging");
    let jobs = Jobs::builder(store.clone()).max_value(4).build().unwrap();

    for _ in 0..2 {
        send(&app, keyed("/ok")).await;
        send(&app, request("/ok")).await;
        send(&app, keyed("/broken")).await;
        send(&forms, request("/ok").header("idempotency-key", token.as_str())).await;
        let _ =
            jobs.run(SECRET, SECRET, async |_| Ok::<_, JobFailure<()>>(SECRET.to_owned())).await;
        let _ =
            jobs.run(SECRET, "failing", async |_| Err::<(), _>(JobFailure::Unknown(SECRET))).await;
    }
    send(&forms, keyed("/ok")).await;
    send(&app, keyed("/ok").header("idempotency-key", SECRET)).await;
    send(&app, keyed("/ok").header("content-type", SECRET)).await;
    send(&app, Request::post("/ok").header("cookie", format!("other={SECRET}"))).await;
    send(&layered(once.to_builder().max_request_body(1)), keyed("/ok")).await;
    send(&app.clone().layer(once.clone()), request("/slow")).await;
    for request in [keyed("/slow"), keyed("/slow"), request("/broken")] {
        let _ = timeout(SECOND, send(&app, request)).await;
    }
    store.set_down(true);
    send(&app, keyed("/ok")).await;
    send(&layered(once.to_builder().on_store_error(OnStoreError::Bypass)), keyed("/ok")).await;
    once.drain().await;

    // The test is worth only as much as the paths that it has taken.
    let decisions = "run replay in-doubt duplicate token-invalid key-invalid key-reused \
                     scope-missing body-too-large misconfigured in-flight busy store-unavailable bypass";
    for decision in decisions.split_whitespace() {
        line_with(&format!("decided decision={decision:?}"));
    }
    for text in
        ["a renewal failed", "lease was lost", "gave up settling", "larger than `max_value`"]
    {
        line_with(text);
    }
    let log = log();
    let as_bytes = format!("{:?}", SECRET.as_bytes());
    for secret in [SECRET, &hex::encode(SECRET), as_bytes.trim_matches(['[', ']']), token.as_str()]
    {
        assert!(!log.contains(secret), "{}", line_with(secret));
    }
}

#[tokio::test(start_paused = true)]
async fn a_sweep_warns_of_a_doubt_that_is_about_to_expire_and_its_label_stays_text() {
    drop(builder());
    let once = tower_once::OnceLayer::builder(MemoryStore::new(), Scope::cookie("session"));
    let once = once.label(|_| Some("7\nERROR forged".to_owned())).doubt_retention(100 * SECOND);
    let once = once.build().unwrap();
    send(&routes().layer(once.clone()), keyed("/broken")).await;
    sleep(95 * SECOND).await;
    once.sweep().await.unwrap();
    let warning = line_with("a doubt is about to expire");
    assert!(
        warning.ends_with(r#"seconds_left=5 path=Some("/broken") label=Some("7\nERROR forged")"#),
        "{warning}"
    );
    assert!(!log().contains(SECRET));
}
