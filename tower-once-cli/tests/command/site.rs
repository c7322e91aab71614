//! A service's store, a few submits in it, and the command that is pointed at it.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use http::{Request, Response, StatusCode};
use serde_json::Value;
use tempfile::TempDir;
use tower::ServiceExt;
use tower_once::store::{MySqlStore, PostgresStore, RedisStore, SqliteStore, Store};
use tower_once::{JobError, JobFailure, Jobs, JobsBuilder, OnceBuilder, OnceLayer, Scope};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_tower-once");
pub const NO_GRACE: Duration = Duration::from_millis(1);
/// A loaded machine must not make the service give up on its store.
const STORE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct User(u64);

pub struct Site {
    pub store: Arc<dyn Store>,
    /// The command's store options.
    pub options: Vec<String>,
    pub keys: String,
    folder: TempDir,
}

impl Site {
    pub async fn sqlite() -> Self {
        let folder = TempDir::new().unwrap();
        let url = format!("sqlite://{}/once.db?mode=rwc", folder.path().display());
        Self { folder, ..Self::at(&[url], &[]).await }
    }

    pub async fn at(urls: &[String], flags: &[&str]) -> Self {
        let redis = RedisStore::builder().skip_eviction_check().response_timeout(STORE_TIMEOUT);
        let url = &*urls[0];
        let store: Arc<dyn Store> = match (url.split(':').next().unwrap(), flags) {
            ("redis", ["--cluster"]) => Arc::new(redis.connect_cluster(urls).await.unwrap()),
            ("redis", ["--sentinel", name]) => {
                Arc::new(redis.connect_sentinel(urls, name).await.unwrap())
            }
            ("redis", _) => Arc::new(redis.connect(url).await.unwrap()),
            ("postgres", _) => {
                let store = PostgresStore::new(sqlx::Pool::connect(url).await.unwrap());
                store.migrate().await.map(|()| Arc::new(store)).unwrap()
            }
            ("mysql", _) => {
                let store = MySqlStore::new(sqlx::Pool::connect(url).await.unwrap());
                store.migrate().await.map(|()| Arc::new(store)).unwrap()
            }
            _ => {
                let store = SqliteStore::new(sqlx::Pool::connect(url).await.unwrap());
                store.migrate().await.map(|()| Arc::new(store)).unwrap()
            }
        };
        let options = urls.iter().flat_map(|url| ["--store", url]).chain(flags.iter().copied());
        let options = options.map(str::to_owned).collect();
        Self { store, options, keys: String::new(), folder: TempDir::new().unwrap() }
    }

    pub fn layer(&self) -> OnceBuilder<Arc<dyn Store>> {
        self.layer_for(users())
    }

    pub fn layer_for(&self, scope: Scope) -> OnceBuilder<Arc<dyn Store>> {
        let builder = OnceLayer::builder(Arc::clone(&self.store), scope);
        builder.store_timeout(STORE_TIMEOUT).grace(NO_GRACE)
    }

    pub fn jobs(&self) -> JobsBuilder {
        Jobs::builder(Arc::clone(&self.store)).store_timeout(STORE_TIMEOUT).grace(NO_GRACE)
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), content).unwrap();
        self.path(name).display().to_string()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs the command with the words of `line`.
    pub fn run(&self, line: &str) -> Ran {
        self.run_with(line, &[])
    }

    /// `more` are further arguments, which may have spaces.
    pub fn run_with(&self, line: &str, more: &[&str]) -> Ran {
        let mut command = command("");
        command.env("TOWER_ONCE_KEYS", &self.keys).args(&self.options);
        Ran::of(command.args(line.split_whitespace()).args(more))
    }
}

pub fn users() -> Scope {
    Scope::extension(|user: &User| user.0)
}

/// The command with no store options, and nothing from the developer's own environment.
pub fn command(line: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.env_clear().env("USER", "on-call").stdin(Stdio::null()).args(line.split_whitespace());
    command
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|it| it.try_into().unwrap());
        Self { status: output.status.code().unwrap(), stdout, stderr }
    }

    /// Checks that it succeeded, and that it said all of `parts`, however its lines were broken.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Self {
        assert_eq!(self.status, 0, "{self:#?}");
        self.mentions(parts)
    }

    #[track_caller]
    pub fn mentions(self, parts: &[&str]) -> Self {
        let words = self.stdout.split_whitespace().chain(self.stderr.split_whitespace());
        let text = Vec::from_iter(words).join(" ");
        for part in parts {
            assert!(text.contains(part), "no {part:?} in\n{}{}", self.stdout, self.stderr);
        }
        self
    }

    #[track_caller]
    pub fn hides(self, secret: &str) -> Self {
        assert!(!self.stdout.contains(secret) && !self.stderr.contains(secret), "{self:#?}");
        self
    }

    /// Checks that it failed with one line, which has `cause` in it.
    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) -> Self {
        let error = self.stderr.lines().last().unwrap_or_default();
        assert!(error.starts_with("error: ") && error.contains(cause), "{self:#?}");
        assert_eq!(self.status, status, "{self:#?}");
        self
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The value of one field of `show`.
    pub fn field(&self, name: &str) -> String {
        let value = self.stdout.lines().find_map(|line| line.strip_prefix(name));
        value.unwrap_or_else(|| panic!("no {name} in {self:#?}")).trim().to_owned()
    }
}

/// User 42's payment.
pub fn payment(key: &str) -> Request<Body> {
    let request = Request::post("/payments").header("idempotency-key", key).extension(User(42));
    request.header("host", "shop.example").body(Body::empty()).unwrap()
}

pub async fn send(app: Router, request: Request<Body>) -> Response<String> {
    let (head, body) = app.oneshot(request).await.unwrap().into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    Response::from_parts(head, String::from_utf8_lossy(&body).into_owned())
}

/// Sends a request to a handler that gives `answer`.
pub async fn submit(
    once: &OnceLayer,
    request: Request<Body>,
    answer: (StatusCode, &'static str),
) -> Response<String> {
    let app = Router::new().fallback(move || async move { answer }).layer(once.clone());
    let response = send(app, request).await;
    once.drain().await;
    response
}

/// Sends the payment to a handler that succeeds with the body `ran`.
pub async fn retry(once: &OnceLayer, key: &str) -> Response<String> {
    submit(once, payment(key), (StatusCode::OK, "ran")).await
}

pub fn id_of(once: &OnceLayer, key: &str) -> String {
    once.record_id(&["42"], &http::Method::POST, "/payments", key).unwrap().to_string()
}

/// Leaves the payment in doubt, and gives its record's id.
pub async fn doubt(once: &OnceLayer, key: &str) -> String {
    let response = submit(once, payment(key), (StatusCode::INTERNAL_SERVER_ERROR, "")).await;
    assert_eq!(response.status(), 500);
    id_of(once, key)
}

pub async fn job_doubt(jobs: &Jobs, key: &str) -> String {
    let ran = jobs.run("payouts", key, async |_| Err::<(), _>(JobFailure::Unknown("lost"))).await;
    assert!(matches!(ran, Err(JobError::InDoubt { .. })), "{ran:?}");
    jobs.record_id("payouts", key).to_string()
}
