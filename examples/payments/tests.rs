//! The drill, with real processes, on each store.

use std::collections::BTreeSet;
use std::env;
use std::time::Duration;

use futures_util::TryStreamExt;
use reqwest_middleware::reqwest::Client;
use tempfile::TempDir;
use testbed::{MariaDb, Postgres, Redis};
use tokio::process::Command;

use crate::drill::{Case, Drill, Report};
use crate::provider::server::Entry;
use crate::settings::Stores;

const ROLE: &str = "PAYMENTS_TEST_ROLE";

/// Runs this binary again, where `on_sqlite` plays the role.
pub fn play(command: &mut Command, role: &str) {
    command.args(["--exact", "tests::on_sqlite", "--nocapture"]).env(ROLE, role);
}

#[test]
fn on_sqlite() {
    if let Ok(role) = env::var(ROLE) {
        return super::run(Some(&role)).unwrap();
    }
    let directory = tempfile::tempdir().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(check(sqlite(&directory), None));
}

#[tokio::test]
#[ignore = "needs mariadbd"]
async fn on_mariadb() {
    let server = MariaDb::start().await;
    check(server.url(), None).await;
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn on_postgres() {
    let server = Postgres::start().await;
    check(server.url(), None).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn on_redis() {
    let (server, directory) = (Redis::start().await, tempfile::tempdir().unwrap());
    check(sqlite(&directory), Some(server.url())).await;
}

fn sqlite(directory: &TempDir) -> String {
    format!("sqlite:{}/payments.db?mode=rwc", directory.path().display())
}

async fn check(database_url: String, redis_url: Option<String>) {
    let drill = Drill::new(Stores { database_url, redis_url }).await.unwrap();
    let reports: Vec<_> = drill.reports().try_collect().await.unwrap();
    for Report { case, status, counts } in &reports {
        assert_eq!((*status, *counts), case.expected(), "{case}");
    }

    // By the provider's word alone: who was charged has a receipt or the money back, never both.
    let ledger = drill.provider.ledger().await.unwrap();
    let customers = |entries: &[Entry]| {
        let customers: BTreeSet<_> = entries.iter().map(|entry| entry.customer).collect();
        assert_eq!(customers.len(), entries.len(), "a customer is in the ledger twice");
        customers
    };
    let (refunded, served) = (customers(&ledger.refunds), customers(&ledger.receipts));
    assert_eq!(customers(&ledger.charges), &refunded | &served);
    assert!(refunded.is_disjoint(&served));
    assert!(refunded.len() >= 2 && served.len() >= 14);
    assert!(ledger.charges.iter().chain(&ledger.refunds).all(|entry| entry.cents == 500));
}

#[tokio::test]
async fn bad_requests_have_no_effect() {
    let directory = tempfile::tempdir().unwrap();
    let drill = Drill::new(Stores { database_url: sqlite(&directory), redis_url: None });
    let drill = drill.await.unwrap();
    let shop = drill.shop(Case::default(), 1, "secret", "").await.unwrap();
    let client = Client::builder().no_proxy().timeout(Duration::from_mins(1)).build().unwrap();
    for (token, key, cents, status) in [
        ("guess", Some("a"), 500, 401),
        ("secret", None, 500, 400),
        ("secret", Some("b"), 0, 422),
        ("secret", Some("c"), -5, 422),
    ] {
        let mut request = (client.post(format!("{}/payments", shop.url)).bearer_auth(token))
            .header("content-type", "application/json")
            .body(format!(r#"{{"cents": {cents}}}"#));
        if let Some(key) = key {
            request = request.header("idempotency-key", key);
        }
        assert_eq!(request.send().await.unwrap().status(), status, "{token} {key:?} {cents}");
    }
    assert_eq!(drill.counts(1).await.unwrap(), [0; 6]);
}

#[test]
fn an_unknown_command_is_named() {
    assert!(super::run(Some("pay")).unwrap_err().to_string().contains("\"pay\""));
}
