//! Settings from a config file.

use std::io;
use std::time::Duration;

use axum::{Router, routing};
use http::StatusCode;
use tower_once::store::MemoryStore;
use tower_once::{
    ConfigError, JobError, JobsConfig, LockConfig, LockError, LockLayer, OnceConfig, OnceLayer,
    Scope,
};

use crate::support::{AMPLE, AnyStore, Runs, builder, on_servers, post};

on_servers!(a_file_sets_up_all_three);

#[derive(serde::Deserialize)]
struct File {
    once: OnceConfig,
    lock: LockConfig,
    jobs: JobsConfig,
}

const FILE: &str = r#"
[once]
namespace = "shop"
lease = "1m"
max_run = "5m"
store_timeout = "1m"
max_waiters = 100
max_detached = 100
identity = "key"
key_header = "x-key"
payload = "bytes"
compare_header = ["x-account"]
any_host = true
skip_path = ["/login"]
retention = "forever"
window = "500ms"
token_lifetime = "1h 30m"
wait = "0s"
on_duplicate = "reject"
on_doubt = "refuse"
on_store_error = "refuse"
final_refusals = [402]
max_request_body = 1024
max_response_body = 1024
max_buffered_bodies = 65536
max_stream_pause = "5s"
replay_set_cookie = false
grace = "1m"
doubt_retention = "60days"
max_steps = 8
max_step_values = 1024

[lock]
name = "money"
by_user_id = true
cooldown = "1h"

[jobs]
retention = "72h"
max_value = 4
"#;

async fn a_file_sets_up_all_three(store: AnyStore) {
    let (file, runs) = (toml::from_str::<File>(FILE).unwrap(), Runs::default());
    let once = OnceLayer::builder(store.clone(), Scope::shared()).config(file.once);
    let counter = runs.clone();
    let route = routing::post(async move || counter.add().to_string());
    let app = Router::new().route("/", route).layer(once.build().unwrap());
    assert_eq!(post(&app, &[]).await, "key-missing");
    assert_eq!(post(&app, &[("x-key", "k")]).await, "200");
    assert_eq!(post(&app, &[("x-key", "k")]).await, "duplicate");
    assert_eq!(post(&app, &[("x-key", "k"), ("x-account", "b")]).await, "key-reused");
    assert_eq!(runs.count(), 1);

    let lock = |scope| LockLayer::builder(store.clone(), scope).store_timeout(AMPLE);
    let from_file = lock(Scope::cookie("id")).config(file.lock).build().unwrap();
    let from_code = lock(Scope::header("x-user")).name("money").by_user_id().build().unwrap();
    from_file.run(42, async |_| ()).await.unwrap();
    assert!(matches!(from_code.run(42, async |_| ()).await, Err(LockError::CoolingDown { .. })));

    let jobs = builder(store).config(file.jobs).build().unwrap();
    let job = async |_| io::Result::Ok(123_456);
    jobs.try_run("payouts", "m1", job).await.unwrap();
    assert!(matches!(jobs.try_run("payouts", "m1", job).await, Err(JobError::Duplicate { .. })));
    let left = jobs.inspect(&jobs.record_id("payouts", "m1")).await.unwrap().time_left;
    assert!((Duration::from_hours(71)..Duration::from_hours(73)).contains(&left), "{left:?}");
}

/// Environment variables give every value as text.
#[tokio::test]
async fn numbers_and_booleans_may_be_text() {
    for (any_host, elsewhere) in [("true", "402"), ("false", "duplicate")] {
        let file = format!(
            r#"once = {{ any_host = "{any_host}", final_refusals = ["402", 404], max_waiters = " 8 " }}
            lock = {{ by_user_id = "{any_host}", max_detached = "8" }}
            jobs = {{ max_value = "4" }}"#
        );
        let (file, runs) = (toml::from_str::<File>(&file).unwrap(), Runs::default());
        let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).final_refusals([]);
        let counter = runs.clone();
        let decline = async move || (StatusCode::PAYMENT_REQUIRED, counter.add().to_string());
        let app = Router::new().fallback(decline).layer(once.config(file.once).build().unwrap());
        for (host, expected) in [("a.example", "402"), ("b.example", elsewhere)] {
            assert_eq!(post(&app, &[("idempotency-key", "k"), ("host", host)]).await, expected);
        }
        assert_eq!(runs.count(), 1);

        let scope = Scope::header("x-user").or(Scope::cookie("id"));
        let lock = LockLayer::builder(MemoryStore::new(), scope).config(file.lock).build().unwrap();
        assert_eq!(lock.run(42, async |_| ()).await.is_ok().to_string(), any_host);

        let jobs = builder(MemoryStore::new()).config(file.jobs).build().unwrap();
        let job = async |_| io::Result::Ok(123_456);
        jobs.try_run("payouts", "m1", job).await.unwrap();
        assert!(matches!(
            jobs.try_run("payouts", "m1", job).await,
            Err(JobError::Duplicate { .. })
        ));
    }
}

#[test]
fn an_unknown_or_bad_setting_is_named() {
    let cases = [
        ("retension", r#""24h""#, "unknown field"),
        ("transactional", "true", "unknown field"),
        ("retention", r#""24 hrz""#, "write a duration"),
        ("retention", r#""24""#, "write a duration"),
        ("lease", "30", "write a duration"),
        ("grace", r#""-1s""#, "write a duration"),
        ("wait", r#""99999999999999999999999h""#, "write a duration"),
        ("identity", r#""keys""#, "key_if_present"),
        ("max_steps", "-1", "usize"),
        ("max_steps", r#""eight""#, "invalid digit"),
        ("max_steps", "true", "usize"),
        ("any_host", r#""yes""#, "`true` or `false`"),
        ("skip_path", r#""/login""#, "sequence"),
    ];
    for (name, value, hint) in cases {
        let json = serde_json::from_str::<OnceConfig>(&format!(r#"{{"{name}": {value}}}"#));
        let toml = toml::from_str::<OnceConfig>(&format!("{name} = {value}"));
        for error in [json.unwrap_err().to_string(), toml.unwrap_err().to_string()] {
            assert!(error.contains(&format!("`{name}`")) && error.contains(hint), "{error}");
        }
    }
    let twice = serde_json::from_str::<LockConfig>(r#"{"wait": "1s", "wait": "2s"}"#);
    assert!(twice.unwrap_err().to_string().contains("duplicate field `wait`"));
    let misplaced = toml::from_str::<JobsConfig>(r#"cooldown = "1s""#);
    assert!(misplaced.unwrap_err().to_string().contains("`cooldown`"));
}

#[test]
fn a_setting_out_of_range_is_named_by_build() {
    let build = |line: &str| -> Result<OnceLayer, ConfigError> {
        let config = toml::from_str(line).unwrap();
        OnceLayer::builder(MemoryStore::new(), Scope::shared()).config(config).build()
    };
    build("").unwrap();
    let lines = [
        r#"lease = "forever""#,
        r#"retention = "0s""#,
        r#"grace = "0s""#,
        r#"key_header = "a b""#,
        r#"skip_path = ["login"]"#,
        "final_refusals = [500]",
        "max_buffered_bodies = 1",
    ];
    for line in lines {
        assert_eq!(Some(build(line).unwrap_err().setting()), line.split(' ').next());
    }
}
