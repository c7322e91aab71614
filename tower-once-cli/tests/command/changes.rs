//! `resolve` and `erase`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tower_once::{Attempt, BoxError, Jobs, Keyring, OnDoubt, RecordId};

use crate::site::{Site, doubt, id_of, job_doubt, payment, retry, send, submit};

async fn stored(site: &Site, id: &str) -> Vec<u8> {
    site.store.read(id.parse().unwrap()).await.unwrap().unwrap().value.into()
}

#[tokio::test]
async fn done_stores_what_was_given_for_the_retention_in_the_record() {
    let site = Site::sqlite().await;
    let builder = site.layer().namespace("shop").retention(Duration::from_hours(72));
    let once = builder.build().unwrap();
    let (id, body) = (doubt(&once, "k").await, site.file("body", "{\"id\": \"ch_81\"}\n"));
    let resolve = format!("resolve {id} --done --status 201 --body {body} --header Location:/p/1");

    let before = stored(&site, &id).await;
    let asked =
        site.run(&resolve).fails(2, "--yes").mentions(&["DONE", "for 3d", "Namespace shop"]);
    assert_eq!((&*asked.stdout, stored(&site, &id).await), ("", before));

    let audit = site.run_with(&resolve, &["--yes"]).says(&[]).hides("ch_81").json_lines();
    let [line] = &audit[..] else { panic!("{audit:?}") };
    let fields = ["operator", "action", "result", "record_id", "status"].map(|name| &line[name]);
    assert_eq!(json!(fields), json!(["on-call", "done", "changed", id, 201]));
    assert_eq!(line["doubt"]["key"], "k");

    let replay = retry(&once, "k").await;
    assert_eq!((replay.status().as_u16(), &**replay.body()), (201, "{\"id\": \"ch_81\"}\n"));
    assert_eq!(replay.headers()["content-type"], "application/json");
    assert_eq!(replay.headers()["location"], "/p/1");
    let inspection = once.inspect(&id.parse().unwrap()).await.unwrap();
    assert!(inspection.time_left > Duration::from_hours(71));
    assert!(!format!("{inspection:?}").contains("ch_81"));
    site.run_with(&resolve, &["--yes"]).fails(4, "is done already");
}

#[tokio::test]
async fn no_effect_follows_the_grace_in_the_record() {
    let site = Site::sqlite().await;
    let patient = site.layer().grace(Duration::from_mins(150)).build().unwrap();
    let id = doubt(&patient, "early").await;
    site.run(&format!("resolve {id} --no-effect --yes")).fails(5, "can still land for 2h");
    site.run(&format!("resolve {id} --no-effect")).fails(5, "can still land for 2h");
    assert_ne!(retry(&patient, "early").await.body(), "ran");

    let hasty = site.layer().build().unwrap();
    let id = doubt(&hasty, "late").await;
    site.run(&format!("resolve {id} --no-effect --yes")).says(&["NO EFFECT", "Resolved."]);
    assert_eq!(retry(&hasty, "late").await.body(), "ran");
}

#[tokio::test]
async fn a_finding_about_an_earlier_run_is_refused() {
    let site = Site::sqlite().await;
    let once = site.layer().on_doubt(OnDoubt::Rerun).build().unwrap();
    let id = doubt(&once, "k").await;
    let revision = site.run(&format!("show {id}")).field("Revision");
    doubt(&once, "k").await;
    site.run(&format!("resolve {id} --revision {revision} --no-effect --yes"))
        .fails(5, "look the effect up again");
}

#[tokio::test]
async fn a_request_takes_no_value_and_a_job_takes_no_response() {
    let site = Site::sqlite().await;
    let jobs = site.jobs().build().unwrap();
    let request = doubt(&site.layer().build().unwrap(), "k").await;
    let job = job_doubt(&jobs, "k").await;
    site.run(&format!("resolve {request} --done --value 1 --yes")).fails(4, "a request's record");
    site.run(&format!("resolve {job} --done --status 200 --yes")).fails(4, "a job's record");

    let done = format!("resolve {job} --done --yes --value");
    for rounded in ["100000000000000000000", r#"{"a":[0.12345678901234567891]}"#] {
        site.run_with(&done, &[rounded]).fails(2, "more digits than can be stored");
    }
    site.run_with(&done, &[r#"{"cents": 18446744073709551615, "rate": 1.50}"#]).says(&["DONE"]);
    let again = jobs.try_run("payouts", "k", async |_| io::Result::Ok(Value::Null)).await.unwrap();
    assert_eq!(again.value, json!({ "cents": u64::MAX, "rate": 1.5 }));
}

#[tokio::test]
async fn what_would_not_be_stored_as_given_is_refused() {
    let site = Site::sqlite().await;
    let once = site.layer().max_response_body(4 << 20).build().unwrap();
    let id = doubt(&once, "k").await;
    let before = stored(&site, &id).await;
    let (text, large) = (site.file("text", "paid"), format!("\"{}\"", "x".repeat(2 << 20)));
    let file = site.file("large", &large);
    for (flags, status, cause) in [
        (format!("--done --status 200 --body {file}"), 4, "--max-bytes"),
        (format!("--done --status 200 --body {text}"), 2, "Content-Type"),
        (format!("--done --status 200 --body {text}.missing"), 2, "cannot read"),
        ("--done --status 200 --header Set-Cookie:a=b".into(), 2, "set-cookie"),
        ("--done --status 200 --header Location".into(), 2, "'Name: value'"),
        ("--done --status 101".into(), 2, "--status"),
        ("--done".into(), 2, "--done needs"),
        ("--no-effect --status 200".into(), 2, "cannot be used with"),
        ("--no-effect --done".into(), 2, "cannot be used with"),
        ("--step-done charge ch_81".into(), 2, "not JSON"),
        ("--step-done charge 1".into(), 4, "no step \"charge\""),
        (String::new(), 2, "--no-effect"),
    ] {
        let ran = site.run(&format!("resolve {id} --yes {flags}")).fails(status, cause);
        assert_eq!((&*ran.stdout, &stored(&site, &id).await), ("", &before));
    }
    site.run(&format!("resolve {id} --yes --done --status 200 --body {file} --max-bytes 4000000"))
        .says(&["Resolved."]);
    assert!(*retry(&once, "k").await.body() == large);
}

/// A job whose second step gives `charge`, or fails. Its value is that step's.
async fn payout(jobs: &Jobs, key: &str, charge: Option<u128>) -> Option<String> {
    let job = async move |attempt: Attempt| {
        let steps = attempt.steps();
        steps.step("reserve").run(async |_| io::Result::Ok(1)).await?;
        let charge = steps.step("charge").run(async |_| charge.ok_or("timed out")).await?;
        Ok::<_, BoxError>(charge.to_string())
    };
    jobs.try_run("payouts", key, job).await.ok().map(|completed| completed.value)
}

#[tokio::test]
async fn finished_steps_stay_finished_and_a_steps_value_keeps_its_digits() {
    let site = Site::sqlite().await;
    let jobs = site.jobs().resumable().build().unwrap();
    let resolve = |key, flags: &str| {
        site.run(&format!("resolve {} --yes {flags}", jobs.record_id("payouts", key)))
    };
    assert_eq!(payout(&jobs, "a", None).await, None);
    resolve("a", "--step-done reserve 2").fails(4, "finished already");
    resolve("a", &format!("--step-done charge {}", u128::MAX)).says(&[]);
    site.run("show --job payouts --key a").says(&["Every step that began has finished"]);
    resolve("a", "--no-effect").fails(4, "no step is open");
    assert_eq!(payout(&jobs, "a", Some(5)).await, Some(u128::MAX.to_string()));

    assert_eq!(payout(&jobs, "b", None).await, None);
    resolve("b", "--no-effect").says(&["the step \"charge\" had NO EFFECT", "stays in `doubts`"]);
    assert_eq!(payout(&jobs, "b", Some(5)).await.as_deref(), Some("5"));
}

#[tokio::test]
async fn a_value_that_could_not_be_stored_can_be_given() {
    let site = Site::sqlite().await;
    let jobs = site.jobs().resumable().max_step_values(4).build().unwrap();
    let job = async |attempt: Attempt| {
        attempt.steps().step("charge").run(async |_| io::Result::Ok(123_456)).await?;
        Err::<(), BoxError>("cut off".into())
    };
    assert!(jobs.try_run("payouts", "k", job).await.is_err());
    let advice = ["without its value", "--step-done charge JSON", "the same store options"];
    let id = site.run("show --job payouts --key k").says(&advice).field("Record");
    site.run(&format!("resolve {id} --step-done charge -7 --yes")).says(&[]);
    site.run(&format!("show {id} --reveal")).says(&["value: -7"]);
}

#[tokio::test]
async fn a_change_is_encrypted_as_its_record_was() {
    let mut site = Site::sqlite().await;
    let encrypted = site.layer().encrypt(Keyring::new([0xbb; 32])).build().unwrap();
    let plain = site.layer().build().unwrap();
    let (secret, open) = (doubt(&encrypted, "secret").await, doubt(&plain, "open").await);
    let done = format!("--done --status 201 --body {} --yes", site.file("body", "\"card\""));

    for keys in [String::new(), "aa".repeat(32)] {
        site.keys = keys;
        site.run(&format!("show {secret}")).says(&["State unreadable", "TOWER_ONCE_KEYS"]);
        site.run("doubts --key secret").says(&["1 record cannot be read"]);
        site.run(&format!("resolve {secret} {done}")).fails(4, "TOWER_ONCE_KEYS");
    }

    site.keys = format!("{}, {}", "aa".repeat(32), "BB".repeat(32));
    site.run("doubts").says(&["secret", "open"]).hides("cannot be read");
    site.run(&format!("resolve {secret} {done}")).says(&[]).hides("not encrypted");
    site.run(&format!("resolve {open} {done}")).says(&["not encrypted"]);
    assert_eq!(retry(&encrypted, "secret").await.body(), "\"card\"");
    assert_eq!(retry(&plain, "open").await.body(), "\"card\"");
    assert!(!stored(&site, &secret).await.windows(4).any(|bytes| bytes == b"card"));
    site.run(&format!("show {secret} --reveal")).says(&["| \"card\""]);
    site.run(&format!("erase {secret} --yes")).says(&["Erased."]);
    assert!(retry(&encrypted, "secret").await.body().contains("duplicate"));

    site.keys = format!("{},{}", "aa".repeat(32), "hunter2");
    site.run("doubts").fails(2, "key 2 of TOWER_ONCE_KEYS").hides("hunter2").hides("aaaa");
}

#[tokio::test]
async fn erase_drops_the_response_and_keeps_the_record() {
    let site = Site::sqlite().await;
    let once = site.layer().build().unwrap();
    submit(&once, payment("k"), (StatusCode::CREATED, "card 4242")).await;
    let id = id_of(&once, "k");
    site.run(&format!("show {id}")).says(&["9 bytes; --reveal"]).hides("card");
    site.run(&format!("erase {id}")).fails(2, "--yes");
    site.run(&format!("show {id} --reveal")).says(&["| content-type: text/plain", "| card 4242"]);

    for result in ["changed", "unchanged"] {
        assert_eq!(
            site.run(&format!("erase {id} --yes")).says(&[]).json_lines()[0]["result"],
            result
        );
    }
    site.run(&format!("show {id} --reveal")).says(&["201 Created", "or erased"]).hides("card");
    assert!(retry(&once, "k").await.body().contains("duplicate"));
    site.run(&format!("erase {} --yes", doubt(&once, "d").await)).fails(4, "resolve it first");
    site.run(&format!("erase {} --yes", RecordId::from_bytes([1; 32]))).fails(3, "no record");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_running_submit_is_left_alone() {
    let site = Site::sqlite().await;
    let (once, started) = (site.layer().build().unwrap(), Arc::new(Notify::new()));
    let signal = Arc::clone(&started);
    let hang = move || async move {
        signal.notify_one();
        std::future::pending::<()>().await;
    };
    tokio::spawn(send(Router::new().fallback(hang).layer(once.clone()), payment("k")));
    started.notified().await;
    let id = id_of(&once, "k");
    site.run(&format!("show {id}")).says(&["State running"]);
    site.run(&format!("resolve {id} --no-effect --yes")).fails(5, "is running");
    site.run(&format!("erase {id} --yes")).fails(5, "is running");
}
