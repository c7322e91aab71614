//! An application written against the release, with a route for each kind of record.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use sqlx::{AssertSqlSafe, Executor, MySql, Pool, Postgres, Sqlite};

use super::once::store::{MySqlStore, PostgresStore, RedisStore, SqliteStore, Store};
use super::once::{
    Attempt, Identity, JobError, JobFailure, Jobs, LockLayer, OnceBuilder, OnceLayer, Scope, Tx,
};
use crate::common::handler::{Handler, MAX_STORED, header};
use crate::common::instance::Version;
use crate::common::place::{Kind, Place};

const HOUR: Duration = Duration::from_hours(1);
/// Long enough for a loaded machine.
const STORE_TIMEOUT: Duration = Duration::from_secs(20);

pub const VERSION: Version = Version {
    migrate: |place| Box::pin(migrate(place)),
    start: |place, handler, lease| Box::pin(start(place, handler, lease)),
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

async fn start(place: Place, handler: Handler, lease: Duration) -> Router {
    on_store!(
        place,
        |store: Db| {
            let app = routes(Arc::new(store.clone()), &handler, lease);
            let book = async move |tx: Tx<Db>, attempt: Attempt, headers: HeaderMap| {
                let insert =
                    format!("INSERT INTO bookings VALUES ('{}')", header(&headers, "x-user"));
                let mut connection = tx.lock().await.unwrap();
                (&mut *connection).execute(AssertSqlSafe(insert)).await.unwrap();
                drop(connection);
                handler.respond(&headers, &attempt.downstream_id()).await
            };
            let layer = once(store, Identity::Key).transactional().build().unwrap();
            app.route("/transaction", post(book).layer(layer))
        },
        {
            let store = RedisStore::builder().response_timeout(STORE_TIMEOUT);
            routes(Arc::new(store.connect(place.url.as_str()).await.unwrap()), &handler, lease)
        }
    )
}

fn once<S: Store>(store: S, identity: Identity) -> OnceBuilder<S> {
    let builder = OnceLayer::builder(store, Scope::header("x-user")).identity(identity);
    let builder = builder.window(HOUR).wait(Duration::ZERO).max_response_body(MAX_STORED);
    builder.store_timeout(STORE_TIMEOUT)
}

fn routes(store: Arc<dyn Store>, handler: &Handler, lease: Duration) -> Router {
    let layer = |identity| once(Arc::clone(&store), identity).lease(lease).build().unwrap();
    let tokens = layer(Identity::Token);
    let lock = LockLayer::builder(Arc::clone(&store), Scope::header("x-user"));
    let lock = lock.cooldown(HOUR).lease(lease).store_timeout(STORE_TIMEOUT).build().unwrap();
    let jobs = Jobs::builder(Arc::clone(&store)).max_value(MAX_STORED);
    let jobs = jobs.lease(lease).store_timeout(STORE_TIMEOUT).build().unwrap();
    let worker = handler.clone();
    Router::new()
        .route("/key", handle(handler).layer(layer(Identity::Key)))
        .route("/content", handle(handler).layer(layer(Identity::Content)))
        .route("/token", handle(handler).layer(tokens.clone()))
        .route("/lock", handle(handler).layer(lock))
        .route("/job", post(move |headers| run_job(jobs, worker, headers)))
        .route("/form", get(move |head| issue_token(tokens, head)))
}

fn handle(handler: &Handler) -> MethodRouter {
    let handler = handler.clone();
    post(async move |attempt: Attempt, headers: HeaderMap| {
        handler.respond(&headers, &attempt.downstream_id()).await
    })
}

async fn issue_token(tokens: OnceLayer, head: Parts) -> String {
    tokens.issue_token(&head).await.unwrap().to_string()
}

/// Tells a job's result as the layer would.
async fn run_job(jobs: Jobs, handler: Handler, headers: HeaderMap) -> Response {
    let user = header(&headers, "x-user").to_owned();
    let job =
        async move |attempt: Attempt| match handler.run(&headers, &attempt.downstream_id()).await {
            (StatusCode::CREATED, value) => Ok(value),
            (StatusCode::BAD_REQUEST, _) => Err(JobFailure::NoEffect(())),
            _ => Err(JobFailure::Unknown(())),
        };
    let (status, code) = match jobs.run(&user, "k", job).await {
        Ok(done) => {
            let replayed = [("idempotent-replayed", done.replayed.to_string())];
            return (StatusCode::CREATED, replayed, done.value).into_response();
        }
        Err(JobError::Failed(())) => return StatusCode::BAD_REQUEST.into_response(),
        Err(JobError::InFlight) => (StatusCode::CONFLICT, "in-flight"),
        Err(JobError::Duplicate { .. }) => (StatusCode::CONFLICT, "duplicate"),
        Err(JobError::InDoubt { .. }) => (StatusCode::INTERNAL_SERVER_ERROR, "in-doubt"),
        Err(JobError::StoreUnavailable(_)) => {
            (StatusCode::SERVICE_UNAVAILABLE, "store-unavailable")
        }
        Err(error) => panic!("{error}"),
    };
    (status, [("once-code", code)]).into_response()
}
