//! `doubts` and `show`.

use std::time::Duration;

use axum::body::Body;
use http::{Request, StatusCode};
use tower_once::{Identity, Resolution, Scope};

use crate::site::{Site, doubt, id_of, job_doubt, payment, retry, submit, users};

#[tokio::test]
async fn doubts_lists_its_namespace_oldest_first_and_filters() {
    let site = Site::sqlite().await;
    let once = site.layer().label(|_| Some("customer 42".to_owned())).build().unwrap();
    let first = doubt(&once, "first").await;
    tokio::time::sleep(Duration::from_millis(5)).await;
    let job = job_doubt(&site.jobs().build().unwrap(), "second").await;
    retry(&once, "finished").await;
    let other = doubt(&site.layer().namespace("other").build().unwrap(), "third").await;

    let table = site.run("doubts").hides(&other).hides("finished").says(&[
        "AGE CAUSE ROUTE KEY LABEL OPEN STEP TIME LEFT",
        "unknown outcome POST /payments first customer 42 -",
        "a job second",
        "2 doubts in",
    ]);
    assert!(table.stdout.find(&first).unwrap() < table.stdout.find(&job).unwrap());
    site.run("doubts --namespace other").says(&[&other]).hides(&first);
    for filter in ["--key first", "--key \"first\"", "--path /payments?a=1", "--label 42"] {
        site.run(&format!("doubts {filter}")).says(&[&first, "1 of 2 doubts"]).hides(&job);
    }
    site.run("doubts --key firs").says(&["Nothing matches among the 2 doubts"]);

    let mut lines = site.run("doubts --json --key first").says(&[]).json_lines();
    let read = once.inspect(&first.parse().unwrap()).await.unwrap().doubt;
    let mut expected = serde_json::to_value(read).unwrap();
    assert!(lines[0]["time_left_ms"].take().is_u64() && expected["time_left_ms"].take().is_u64());
    assert_eq!(lines, [expected]);
}

#[tokio::test]
async fn a_clients_text_cannot_steer_the_terminal() {
    const TEXT: &str = "a\x1b[2J\r\nState done\x07\x7f\u{9b}1A\u{202e}\u{2028}é";
    let site = Site::sqlite().await;
    let jobs = site.jobs().label(|_, key| Some(key.to_owned())).build().unwrap();
    let (job, once) = (job_doubt(&jobs, TEXT).await, site.layer().build().unwrap());
    submit(&once, payment("k"), (StatusCode::OK, TEXT)).await;

    let listed = site.run("doubts --json").says(&[]);
    assert_eq!(listed.json_lines()[0]["key"], TEXT);
    let escaped = r"a\u{1b}[2J";
    for ran in [
        listed,
        site.run("doubts").says(&[escaped]),
        site.run(&format!("show {job}")).says(&[escaped, "é"]),
        site.run(&format!("show {} --reveal", id_of(&once, "k"))).says(&[escaped]),
        site.run_with("show --job unknown --key", &[TEXT]).fails(3, escaped),
        site.run(&format!("resolve {job} --no-effect --yes")).says(&[escaped]),
    ] {
        let text = ran.stdout + &ran.stderr;
        assert!(text.chars().all(|it| matches!(it, ' '..='~' | '\n' | 'é')), "{text:?}");
        assert!(!text.contains("\nState done"), "{text:?}");
    }
}

#[tokio::test]
async fn show_finds_a_request_under_every_scope() {
    let site = Site::sqlite().await;
    let nobody = || Scope::from_fn(|_| None::<u8>);
    for (scope, text, user) in [
        (users(), "extension", &["--user", "42"][..]),
        (Scope::header("x-account"), "header:X-Account", &["--user", "a1"]),
        (Scope::shared(), "shared", &[]),
        (nobody().or(users()), "extension or extension", &["--user", "", "--user", "42"]),
        (
            Scope::host().and(nobody().or(Scope::cookie("sid"))),
            "host and (extension or cookie:sid)",
            &["--user", "Shop.Example", "--user", "", "--user", "s1"],
        ),
    ] {
        let mut request = payment("k");
        request.headers_mut().insert("x-account", "a1".parse().unwrap());
        request.headers_mut().insert("cookie", "sid=s1".parse().unwrap());
        let find = || {
            let line = "show --method post --path /payments?page=2 --key \"k\"";
            site.run_with(line, &[&["--scope", text], user].concat())
        };
        find().fails(3, "no record");
        submit(&site.layer_for(scope).build().unwrap(), request, (StatusCode::CREATED, "")).await;
        find().says(&["State done", "201 Created"]);
    }
    site.run("show --path /payments --key k").fails(2, "give one --user for each part");
    for scope in ["user", "host and", "(host", "host)", "cookie:", &"(".repeat(50_000)] {
        site.run_with("show --user 1 --path /p --key k --scope", &[scope]).fails(2, "--scope");
    }
}

#[tokio::test]
async fn show_finds_jobs_and_form_tokens() {
    let site = Site::sqlite().await;
    let jobs = site.jobs().build().unwrap();
    let id = job_doubt(&jobs, "m-1").await;
    site.run("show --job payouts --key m-1").says(&[&id, "a job", "--done --value JSON"]);
    let job = async |_| std::io::Result::Ok(["iban".to_owned()]);
    jobs.try_run("payouts", "m-2", job).await.unwrap();
    site.run("show --job payouts --key m-2").says(&["Value 8 bytes"]).hides("iban").hides("200 OK");
    site.run("show --job payouts --key m-2 --reveal").says(&["| [\"iban\"]"]);

    let once = site.layer().identity(Identity::Token).build().unwrap();
    let token = once.issue_token(&payment("").into_parts().0).await.unwrap();
    site.run_with("show --user 42 --token", &[token.as_str()]).says(&["State free"]);
}

#[tokio::test]
async fn show_says_what_it_looked_for() {
    let site = Site::sqlite().await;
    doubt(&site.layer().build().unwrap(), "k").await;
    let ran = site.run("show --user 42 --path /payment --key k").fails(
        3,
        "POST /payment with key \"k\" from user \"42\" (scope extension) in namespace \"once\"",
    );
    assert_eq!((&*ran.stdout, ran.stderr.lines().count()), ("", 1));
    site.run(&format!("show {}", "0".repeat(64))).fails(3, "has no record 0000");
    site.run("show 12ab").fails(2, "64 hexadecimal digits");
    site.run("show --key k").fails(2, "give a record's id");
}

#[tokio::test]
async fn show_says_whether_a_reconciler_will_come_and_when_the_grace_ends() {
    let site = Site::sqlite().await;
    let builder = site.layer_for(Scope::shared()).grace(Duration::from_mins(150));
    let once = builder.reconcile("bank", async |_| Ok(Resolution::NoEffect)).build().unwrap();
    let failure = (StatusCode::INTERNAL_SERVER_ERROR, "");
    submit(&once, payment("k"), failure).await;
    submit(&once, Request::post("/keyless").body(Body::empty()).unwrap(), failure).await;
    let show = |path: &str| {
        let listed = site.run_with("doubts --json --path", &[path]).json_lines();
        site.run_with("show", &[listed[0]["record_id"].as_str().unwrap()])
    };
    show("/payments").says(&["The reconciler \"bank\" gets", "Grace ends in 2h", "Next, wait 2h"]);
    show("/keyless").says(&["No reconciler", "had no idempotency key"]);

    let id = doubt(&site.layer().build().unwrap(), "plain").await;
    let shown = site.run(&format!("show {id}")).says(&["none was set", "Grace has ended"]);
    let read = once.inspect(&id.parse().unwrap()).await.unwrap().doubt.unwrap();
    assert_eq!(Some(shown.field("Downstream id")), read.downstream_id());
}
