//! An application written against the release, with a route for each kind of record.
//!
//! Every route is there twice: as it is named, and with encryption under `/encrypted`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Executor, MySql, Pool, Postgres, Sqlite};

use super::once::store::{MySqlStore, PostgresStore, RedisStore, SqliteStore, Store};
use super::once::{
    Attempt, BoxError, Doubt, Identity, JobError, JobFailure, Jobs, JobsBuilder, Keyring,
    LockLayer, OnDoubt, OnceBuilder, OnceLayer, Resolution, Scope, StepError, Steps, Tx,
};
use crate::common::handler::{Handler, MAX_STORED, Order, header, response};
use crate::common::instance::{Doubts, Setup, Version};
use crate::common::place::{Kind, Place};

const HOUR: Duration = Duration::from_hours(1);
/// Long enough for a loaded machine.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(20);
/// For the routes whose doubts an operator resolves.
pub const SHORT_GRACE: Duration = Duration::from_millis(100);
/// The records in `data/` are encrypted with it.
const KEY: [u8; 32] = *b"this key guards only test values";

pub const VERSION: Version = Version {
    migrate: |place| Box::pin(migrate(place)),
    start: |place, handler, setup, lease| Box::pin(start(place, handler, setup, lease)),
    doubts: |place| Box::pin(doubts(place)),
};

/// Evaluates `$sql` with a store and the name of its database's type, or else `$redis`.
macro_rules! on_store {
    ($place:expr, |$store:ident: $database:ident| $sql:expr, $redis:expr) => {
        match $place.kind {
            Kind::Redis => $redis,
            Kind::MariaDb => on_store!(@ $place, $store, $database, MySqlStore, MySql, $sql),
            Kind::Postgres => on_store!(@ $place, $store, $database, PostgresStore, Postgres, $sql),
            Kind::Sqlite => on_store!(@ $place, $store, $database, SqliteStore, Sqlite, $sql),
        }
    };
    (@ $place:expr, $store:ident, $database:ident, $type:ty, $actual:ty, $sql:expr) => {{
        type $database = $actual;
        let $store = <$type>::new(Pool::<$database>::connect(&$place.url).await.unwrap());
        $sql
    }};
}

async fn migrate(place: Place) -> Option<String> {
    on_store!(
        place,
        |store: Db| store.migrate().await.map(|()| Some(store.schema())).unwrap(),
        None
    )
}

pub async fn connect(place: &Place) -> Arc<dyn Store> {
    on_store!(place, |store: Db| Arc::new(store), {
        let store = RedisStore::builder().response_timeout(STORE_TIMEOUT);
        Arc::new(store.connect(place.url.as_str()).await.unwrap())
    })
}

async fn start(place: Place, handler: Handler, setup: Setup, lease: Duration) -> Router {
    let plain = Settings { handler, setup, lease, is_encrypted: false };
    let encrypted = Settings { is_encrypted: setup != Setup::RerunWithoutKey, ..plain.clone() };
    let both = |routes: &dyn Fn(&Settings) -> Router| {
        routes(&plain).nest("/encrypted", routes(&encrypted))
    };
    on_store!(
        place,
        |store: Db| both(&|settings| {
            let handler = settings.handler.clone();
            let book = async move |tx: Tx<Db>, attempt: Attempt, headers: HeaderMap| {
                let insert =
                    format!("INSERT INTO bookings VALUES ('{}')", header(&headers, "x-user"));
                let mut connection = tx.lock().await.unwrap();
                (&mut *connection).execute(AssertSqlSafe(insert)).await.unwrap();
                drop(connection);
                handler.respond(&headers, &attempt.downstream_id()).await
            };
            let layer = settings.once(store.clone(), Identity::Key).transactional();
            let routes = settings.routes(Arc::new(store.clone()));
            routes.route("/transaction", post(book).layer(layer.build().unwrap()))
        }),
        {
            let store = connect(&place).await;
            both(&|settings| settings.routes(Arc::clone(&store)))
        }
    )
}

/// Adds what each doubt says of its steps' values and ids.
async fn doubts(place: Place) -> Doubts {
    let once = OnceLayer::builder(connect(&place).await, Scope::shared());
    let once = once.encrypt(Keyring::new(KEY)).store_timeout(STORE_TIMEOUT).build().unwrap();
    let describe = |doubt: Doubt| {
        let Value::Object(mut fields) = json!(doubt) else { panic!("a doubt is an object") };
        let steps = doubt.steps();
        for name in steps.finished().into_iter().chain(steps.open()) {
            let value = steps.get::<String>(&name).unwrap_or_else(|_| Some("lost".to_owned()));
            fields.insert(format!("step {name}"), json!([steps.downstream_id(&name), value]));
        }
        (doubt.record_id().to_string(), fields)
    };
    once.doubts().map_ok(describe).try_collect().await.unwrap()
}

#[derive(Clone)]
struct Settings {
    handler: Handler,
    setup: Setup,
    lease: Duration,
    is_encrypted: bool,
}

impl Settings {
    fn on_doubt(&self) -> OnDoubt {
        if self.setup == Setup::Usual { OnDoubt::Refuse } else { OnDoubt::Rerun }
    }

    fn once<S: Store>(&self, store: S, identity: Identity) -> OnceBuilder<S> {
        let builder = OnceLayer::builder(store, Scope::header("x-user"))
            .identity(identity)
            .label(|head| Some(header(&head.headers, "x-user").to_owned()))
            .on_doubt(self.on_doubt())
            .window(HOUR)
            .wait(Duration::ZERO)
            .max_response_body(MAX_STORED)
            .store_timeout(STORE_TIMEOUT);
        if self.is_encrypted { builder.encrypt(Keyring::new(KEY)) } else { builder }
    }

    fn jobs(&self, store: Arc<dyn Store>) -> JobsBuilder {
        let builder = Jobs::builder(store)
            .label(|scope, _| Some(scope.to_owned()))
            .on_doubt(self.on_doubt())
            .max_value(MAX_STORED)
            .lease(self.lease)
            .store_timeout(STORE_TIMEOUT);
        if self.is_encrypted { builder.encrypt(Keyring::new(KEY)) } else { builder }
    }

    fn routes(&self, store: Arc<dyn Store>) -> Router {
        let once = |identity| self.once(Arc::clone(&store), identity).lease(self.lease);
        let plain = |identity| self.plain().layer(once(identity).build().unwrap());
        let jobs = || self.jobs(Arc::clone(&store));
        let tokens = once(Identity::Token).build().unwrap();
        let operator = once(Identity::Key).grace(SHORT_GRACE).build().unwrap();
        let lock = LockLayer::builder(Arc::clone(&store), Scope::header("x-user")).by_user_id();
        let lock = lock.cooldown(HOUR).lease(self.lease).store_timeout(STORE_TIMEOUT);
        let routes = Router::new()
            .route("/key", plain(Identity::Key))
            .route("/content", plain(Identity::Content))
            .route("/keyless", plain(Identity::KeyOrContent))
            .route("/token", self.plain().layer(tokens.clone()))
            .route("/lock", self.plain().layer(lock.build().unwrap()))
            .route("/job", self.job(jobs(), Job::Plain))
            .route("/job-payload", self.job(jobs(), Job::WithPayload))
            .route("/form", get(move |head| issue_token(tokens, head)))
            .route("/no-effect", post(move |headers| resolve(operator, headers)));
        if self.setup != Setup::Usual {
            return routes
                .route("/reconciled", plain(Identity::Key))
                .route("/steps", plain(Identity::Key))
                .route("/job-steps", self.job(jobs(), Job::Plain));
        }

        let (handler, ledger) = (self.handler.clone(), self.handler.clone());
        let reconciled = once(Identity::Key)
            .reconcile("charges", move |doubt| std::future::ready(look_up(&ledger, &doubt)));
        let resumable = once(Identity::Key).resumable();
        let resumable = resumable.grace(SHORT_GRACE).max_step_values(MAX_STORED);
        let resumable_jobs = jobs().resumable().grace(SHORT_GRACE).max_step_values(MAX_STORED);
        let with_steps = async move |steps: Steps, headers: HeaderMap| {
            let (status, body) = pay(&steps, &handler, &headers).await?;
            Ok::<_, StepError>(response(&headers, status, body))
        };
        routes
            .route("/reconciled", self.plain().layer(reconciled.build().unwrap()))
            .route("/steps", post(with_steps).layer(resumable.build().unwrap()))
            .route("/job-steps", self.job(resumable_jobs, Job::WithSteps))
    }

    fn plain(&self) -> MethodRouter {
        let handler = self.handler.clone();
        post(async move |attempt: Attempt, headers: HeaderMap| {
            handler.respond(&headers, &attempt.downstream_id()).await
        })
    }

    fn job(&self, jobs: JobsBuilder, job: Job) -> MethodRouter {
        let (jobs, handler) = (jobs.build().unwrap(), self.handler.clone());
        post(move |headers, body| run_job(jobs, job, handler, headers, body))
    }
}

/// A step of each kind. When the order is a status or `large`, it ends after the first.
async fn pay(
    steps: &Steps,
    handler: &Handler,
    headers: &HeaderMap,
) -> Result<(StatusCode, String), StepError> {
    let order = &Order::of(headers);
    let effect = |step: &'static str| {
        move |id: String| async move {
            let value = handler.run(headers, step, &id).await;
            let fails = order.action == "fail" && order.detail == step;
            if fails { Err(io::Error::from(io::ErrorKind::TimedOut)) } else { Ok(value) }
        }
    };
    let reserved = steps.step("reserve").run(effect("reserve")).await?;
    if order.action == "large" || !order.status().is_success() {
        return Ok((StatusCode::INTERNAL_SERVER_ERROR, String::new()));
    }
    // The run that charged may have ended with a release, so only the case's name tells of it.
    let was_charged = header(headers, "x-user").ends_with("CheckedStepOpen");
    let find = |id: String| std::future::ready(Ok(was_charged.then(|| format!("found {id}"))));
    let charged = steps.step("charge").check(find).run(effect("charge")).await?;
    let sent = steps.step("receipt").repeatable().run(effect("receipt")).await?;
    Ok((StatusCode::CREATED, format!("{reserved} {charged} {sent}")))
}

fn look_up(handler: &Handler, doubt: &Doubt) -> Result<Resolution, BoxError> {
    let (user, id) = doubt.label().zip(doubt.downstream_id()).ok_or("no description")?;
    match &*handler.last_order(user).detail {
        "unclear" => Err("the provider is down".into()),
        "nothing" => Ok(Resolution::NoEffect),
        _ => {
            let found = Response::builder().status(StatusCode::CREATED).header("x-receipt", "one");
            Ok(Resolution::Done(found.body(format!("found {id}").into())?))
        }
    }
}

async fn issue_token(tokens: OnceLayer, head: Parts) -> String {
    tokens.issue_token(&head).await.unwrap().to_string()
}

/// Resolves the user's doubt as having had no effect.
async fn resolve(operator: OnceLayer, headers: HeaderMap) -> StatusCode {
    let doubts: Vec<Doubt> = operator.doubts().try_collect().await.unwrap();
    let doubt = doubts.iter().find(|doubt| doubt.label() == Some(header(&headers, "x-user")));
    let resolved = operator.resolve_doubt(doubt.unwrap(), Resolution::NoEffect).await;
    resolved.map_or(StatusCode::CONFLICT, |()| StatusCode::OK)
}

#[derive(Clone, Copy, PartialEq)]
enum Job {
    Plain,
    WithPayload,
    WithSteps,
}

/// Tells a job's result as the layer would.
async fn run_job(
    jobs: Jobs,
    job: Job,
    handler: Handler,
    headers: HeaderMap,
    body: String,
) -> Response {
    let user = header(&headers, "x-user").to_owned();
    let work = move |attempt: Attempt| async move {
        let (status, value) = if job == Job::WithSteps {
            pay(&attempt.steps(), &handler, &headers).await.map_err(|_| JobFailure::Unknown(()))?
        } else {
            let value = handler.run(&headers, "", &attempt.downstream_id()).await;
            (Order::of(&headers).status(), value)
        };
        match status {
            StatusCode::CREATED => Ok(value),
            StatusCode::BAD_REQUEST => Err(JobFailure::NoEffect(())),
            _ => Err(JobFailure::Unknown(())),
        }
    };
    let result = if job == Job::WithPayload {
        jobs.run_with(&user, "k", &json!({ "form": body, "rates": [1, 0.5] }), work).await
    } else {
        jobs.run(&user, "k", work).await
    };
    let (status, code) = match result {
        Ok(done) => {
            let replayed = [("idempotent-replayed", done.replayed.to_string())];
            return (StatusCode::CREATED, replayed, done.value).into_response();
        }
        Err(JobError::Failed(())) => return StatusCode::BAD_REQUEST.into_response(),
        Err(JobError::InFlight) => (StatusCode::CONFLICT, "in-flight"),
        Err(JobError::Duplicate { .. }) => (StatusCode::CONFLICT, "duplicate"),
        Err(JobError::KeyReused) => (StatusCode::UNPROCESSABLE_ENTITY, "key-reused"),
        Err(JobError::InDoubt { .. }) => (StatusCode::INTERNAL_SERVER_ERROR, "in-doubt"),
        Err(JobError::StoreUnavailable(_)) => {
            (StatusCode::SERVICE_UNAVAILABLE, "store-unavailable")
        }
        Err(error) => panic!("{error}"),
    };
    (status, [("once-code", code)]).into_response()
}
