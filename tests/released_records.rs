//! Today's code opens the records that the released code wrote, and answers as that did.
//!
//! `scripts/release record` made the data. It stands for stores in production, so it is never
//! made anew to get this test to pass.
#![cfg(all(
    feature = "axum",
    feature = "redis",
    feature = "mysql",
    feature = "postgres",
    feature = "sqlite"
))]

#[allow(dead_code, reason = "the package in `tests/release` uses the rest")]
#[path = "release/common/mod.rs"]
mod common;

#[path = "release/common"]
mod today {
    use tower_once as once;
    pub mod app;
}

use std::collections::BTreeSet;
use std::future::ready;

use futures_util::TryStreamExt;
use testbed::eventually;
use tower_once::{Doubt, OnceLayer, Resolution, Scope};

use common::cases::{Case, Left, State, cases};
use common::instance::{Instance, Setup};
use common::place::{Kind, Place};
use common::snapshot::Snapshot;
use common::submit::Submit;
use today::app::{SHORT_GRACE, STORE_TIMEOUT, VERSION, connect};

/// How much of a record's time may pass between its restoring and its listing.
const SLACK_MS: u64 = 120_000;

/// A store that holds a release's records, and today's code on it.
struct Restored {
    snapshot: Snapshot,
    today: Instance,
}

impl Restored {
    async fn new(kind: Kind, format: u8) -> Self {
        let (root, file) = (env!("CARGO_MANIFEST_DIR"), Snapshot::file_name(kind));
        let data = std::fs::read(format!("{root}/tests/release/data/format-{format}/{file}"));
        let snapshot: Snapshot = serde_json::from_slice(&data.unwrap()).unwrap();
        assert_eq!(snapshot.records.len(), snapshot.retries.len());
        let place = Place::start(kind).await;
        snapshot.restore(&place).await;
        Self { snapshot, today: VERSION.instance(&place, Setup::Usual).await }
    }

    /// One for each record.
    fn cases(&self) -> Vec<Case> {
        let mut cases = cases(self.today.place.kind);
        cases.retain(|case| self.snapshot.retries.contains_key(&case.name()));
        assert_eq!(cases.len(), self.snapshot.records.len(), "a record has lost its case");
        cases
    }

    fn submit(&self, case: Case) -> Submit {
        Submit::new(case.target, case.name(), self.snapshot.retries[&case.name()].token.clone())
    }

    /// The release's reply holds the stored response, the steps' values and the downstream ids.
    async fn answers_as_the_release_did(&self, case: Case) {
        let left = Left { case, submit: self.submit(case), success: None, effects: Vec::new() };
        let reply = left.retry(&self.today).await;
        if !case.is_late_repeat(&reply) {
            assert_eq!(reply, self.snapshot.retries[&case.name()].reply, "{}", case.name());
        }
        // What it has written over the release's record must hold too.
        left.submit.named("again").send(&self.today.app).await;
        let effects = self.today.handler.effects(&case.name());
        assert_eq!(effects.len(), case.effects(), "{}", case.name());
    }

    /// A doubt may have more fields today.
    async fn lists_the_doubts_that_the_release_did(&self) {
        let released = &self.snapshot.doubts;
        let listed = (VERSION.doubts)(self.today.place.clone()).await;
        assert!(!released.is_empty());
        assert_eq!(Vec::from_iter(listed.keys()), Vec::from_iter(released.keys()));
        for (released, listed) in released.values().zip(listed.values()) {
            let has_steps = released.keys().any(|name| name.starts_with("step "));
            for (name, value) in released {
                let is_same = if name == "time_left_ms" {
                    value.as_u64().unwrap().abs_diff(listed[name].as_u64().unwrap()) < SLACK_MS
                } else if name == "downstream_id" && has_steps {
                    // Its effects were made under its steps' ids, so this one would find nothing.
                    listed[name].is_null()
                } else {
                    listed.get(name) == Some(value)
                };
                assert!(is_same, "{name} differs: {listed:#?} was {released:#?}");
            }
        }
    }

    /// A doubt of format 1 has only its id, so no reconciler can look it up.
    async fn leaves_bare_doubts_to_an_operator(&self) {
        let store = connect(&self.today.place).await;
        let once = OnceLayer::builder(store, Scope::shared()).grace(SHORT_GRACE);
        let once = once.store_timeout(STORE_TIMEOUT).namespace("another");
        let once = once.reconcile("charges", |_| ready(Ok(Resolution::NoEffect))).build().unwrap();
        let mut in_doubt = self.cases();
        in_doubt.retain(|case| matches!(case.state, State::Lapsed | State::InDoubt));
        in_doubt.retain(|case| case.target.route != "transaction");

        let sweep = once.sweep().await.unwrap();
        assert_eq!((sweep.done, sweep.no_effect, sweep.failed), (0, 0, 0));
        let doubts: Vec<Doubt> = once.doubts().try_collect().await.unwrap();
        let ids: BTreeSet<_> = doubts.iter().map(|doubt| doubt.record_id().to_string()).collect();
        assert_eq!((ids.len(), in_doubt.len()), (8, 8));
        for doubt in &doubts {
            assert_eq!(
                (doubt.path(), doubt.downstream_id(), doubt.started_at()),
                (None, None, None)
            );
            let resolve = || async { once.resolve_doubt(doubt, Resolution::NoEffect).await.ok() };
            eventually("the grace has passed", resolve).await;
        }
        for case in in_doubt {
            let reply = self.submit(case).send(&self.today.app).await;
            let effects = self.today.handler.effects(&case.name());
            assert_eq!((&*reply.summary, effects.len()), ("201", 1), "{}", case.name());
        }
    }
}

async fn format_1_opens_whole(kind: Kind) {
    let restored = Restored::new(kind, 1).await;
    // Its locks went by the scope's source, and the application's go by the user's id. A lock's
    // value is the same in format 2.
    for case in restored.cases().into_iter().filter(|case| case.target.route != "lock") {
        restored.answers_as_the_release_did(case).await;
    }
    restored.leaves_bare_doubts_to_an_operator().await;
}

async fn format_2_opens_whole(kind: Kind) {
    let restored = Restored::new(kind, 2).await;
    restored.lists_the_doubts_that_the_release_did().await;
    for case in restored.cases() {
        restored.answers_as_the_release_did(case).await;
    }
}

macro_rules! on {
    ($store:ident: $kind:ident $(, $needs:literal)?) => {
        mod $store {
            #[tokio::test]
            $(#[ignore = $needs])?
            async fn format_1_opens_whole() {
                super::format_1_opens_whole(super::Kind::$kind).await;
            }

            #[tokio::test]
            $(#[ignore = $needs])?
            async fn format_2_opens_whole() {
                super::format_2_opens_whole(super::Kind::$kind).await;
            }
        }
    };
}

on!(redis: Redis, "needs redis-server");
on!(mariadb: MariaDb, "needs mariadbd");
on!(postgres: Postgres, "needs postgres");
on!(sqlite: Sqlite);
