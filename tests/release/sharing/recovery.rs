//! A released instance beside one that reconciles and resumes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, Response, StatusCode};
use axum::routing::post;
use futures_util::TryStreamExt;
use sqlx::Pool;
use testbed::eventually;
use tower_once::store::{MySqlStore, PostgresStore, RedisStore, SqliteStore, Store};
use tower_once::{Doubt, OnceBuilder, OnceLayer, Resolution, Scope, StepError, Steps};

use crate::OLD;
use crate::common::handler::{Handler, header};
use crate::common::instance::Submit;
use crate::common::place::{Kind, Place};

const PATIENCE: Duration = Duration::from_secs(20);

async fn today(place: &Place) -> OnceBuilder<Arc<dyn Store>> {
    let url = place.url.as_str();
    let store: Arc<dyn Store> = match place.kind {
        Kind::Redis => {
            Arc::new(RedisStore::builder().response_timeout(PATIENCE).connect(url).await.unwrap())
        }
        Kind::MariaDb => Arc::new(MySqlStore::new(Pool::connect(url).await.unwrap())),
        Kind::Postgres => Arc::new(PostgresStore::new(Pool::connect(url).await.unwrap())),
        Kind::Sqlite => Arc::new(SqliteStore::new(Pool::connect(url).await.unwrap())),
    };
    let once = OnceLayer::builder(store, Scope::header("x-user"));
    once.store_timeout(PATIENCE).grace(Duration::from_millis(100))
}

fn submit(user: &str) -> Submit {
    Submit::new("key", user.to_owned(), None)
}

pub async fn an_old_instance_never_finds_a_submit_with_steps_free(place: &Place) {
    (OLD.migrate)(place.clone()).await;
    let (handler, old_handler) = (Handler::default(), Handler::default());
    let old = OLD.instance(place, &old_handler).await;
    let effects = handler.clone();
    let pay = async move |steps: Steps, headers: HeaderMap| {
        let charge = async |id: String| io::Result::Ok(effects.run(&headers, &id).await.1);
        let receipt = steps.step("charge").run(charge).await?;
        let status = header(&headers, "x-do").parse().unwrap_or(StatusCode::CREATED);
        Ok::<_, StepError>((status, receipt))
    };
    let new = Router::new()
        .route("/key", post(pay).layer(today(place).await.resumable().build().unwrap()));

    let (held, app) = (submit("ann").doing("hold"), new.clone());
    let run = tokio::spawn(async move { held.send(&app).await });
    handler.has_started("ann").await;
    assert_eq!(submit("ann").send(&old).await.summary, "409 in-flight");
    handler.release();
    let (first, replay) = (run.await.unwrap(), submit("ann").send(&old).await);
    assert_eq!((&*replay.summary, replay.body), ("201 again", first.body));

    assert_eq!(submit("bob").doing("503").send(&new).await.summary, "500 in-doubt");
    assert_eq!(submit("bob").send(&old).await.summary, "500 in-doubt");
    assert_eq!(submit("bob").send(&new).await.summary, "201");
    assert_eq!(submit("bob").send(&old).await.summary, "201 again");
    for user in ["ann", "bob"] {
        assert_eq!((handler.runs(user), old_handler.runs(user)), (1, 0));
    }
}

pub async fn an_old_doubt_is_listed_but_only_a_new_one_is_reconciled(place: &Place) {
    (OLD.migrate)(place.clone()).await;
    let (handler, lookups) = (Handler::default(), Handler::default());
    let old = OLD.instance(place, &handler).await;
    let counted = lookups.clone();
    let reconcile = move |_: Doubt| {
        let held = [("x-user", "lookup"), ("x-do", "hold")];
        let held = held.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let lookups = counted.clone();
        async move {
            lookups.run(&HeaderMap::from_iter(held), "").await;
            Ok(Resolution::Done(Response::new("found".into())))
        }
    };
    let once = today(place).await.reconcile("charges", reconcile).build().unwrap();
    let effects = handler.clone();
    let pay = async move |headers: HeaderMap| effects.respond(&headers, "").await;
    let new = Router::new().route("/key", post(pay).layer(once.clone()));
    submit("old").doing("500").send(&old).await;
    submit("new").doing("500").send(&new).await;
    assert_eq!(submit("new").send(&old).await.summary, "500 in-doubt");

    let sweeper = once.clone();
    let sweep = tokio::spawn(async move { sweeper.sweep().await.unwrap() });
    lookups.has_started("lookup").await;
    assert_eq!(submit("new").send(&old).await.summary, "409 in-flight");
    lookups.release();
    let counts = sweep.await.unwrap();
    assert_eq!((counts.done, counts.left), (1, 1));
    assert_eq!(submit("new").send(&old).await.body, "found");
    assert_eq!(submit("old").send(&new).await.summary, "500 in-doubt");
    assert_eq!(lookups.runs("lookup"), 1);

    let elsewhere = today(place).await.namespace("other").build().unwrap();
    let doubts: Vec<_> = elsewhere.doubts().try_collect().await.unwrap();
    let [doubt] = &doubts[..] else { panic!("{doubts:?}") };
    assert_eq!((doubt.path(), doubt.downstream_id(), doubt.started_at()), (None, None, None));
    let resolve = || async { once.resolve_doubt(doubt, Resolution::NoEffect).await.ok() };
    eventually("the grace has passed", resolve).await;
    assert_eq!(submit("old").send(&old).await.summary, "201");
    assert_eq!((handler.runs("old"), handler.runs("new")), (2, 1));
}
