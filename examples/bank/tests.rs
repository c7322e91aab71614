//! The bank as its own process, over HTTP, on each database.

use std::collections::BTreeSet;
use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use axum::body::{Body, to_bytes};
use http::{Request, Response};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use sqlx::{Connection, Executor, MySqlConnection, PgConnection, SqliteConnection};
use testbed::{MariaDb, Postgres, Process};
use tokio::task::JoinSet;

const IS_SERVER: &str = "BANK_TEST_SERVER";

#[test]
fn on_sqlite() {
    if env::var_os(IS_SERVER).is_some() {
        assert_eq!(super::main(), std::process::ExitCode::SUCCESS);
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/bank.db?mode=rwc", directory.path().display());
    tokio::runtime::Runtime::new().unwrap().block_on(check::<SqliteConnection>(&url));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs mariadbd"]
async fn on_mariadb() {
    let server = MariaDb::start().await;
    check::<MySqlConnection>(&server.url()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgres"]
async fn on_postgres() {
    let server = Postgres::start().await;
    check::<PgConnection>(&server.url()).await;
}

async fn check<C: Connection>(url: &str)
where
    for<'c> &'c mut C: Executor<'c, Database = C::Database>,
{
    let (_one, first) = Bank::start(url, 0);
    let (_two, second) = Bank::start(url, 0);
    let (_three, cautious) = Bank::start(url, 60_000);
    let mut db = C::connect(url).await.unwrap();

    racing_withdrawals_never_overdraw([&first, &second]).await;
    let ledger = "SELECT 1 FROM withdrawals WHERE owner = 'racer' AND amount = 7";
    assert_eq!(db.fetch_all(ledger).await.unwrap().len(), 142);
    a_stale_version_is_refused_and_leaves_the_key_usable(&first).await;
    a_second_click_is_refused_during_the_cooldown(&cautious).await;
    bad_requests_book_nothing(&first).await;

    // The unique key still holds when the records have gone.
    db.execute("DELETE FROM tower_once").await.unwrap();
    assert_eq!(first.post("/withdrawals", "tabs", "w", 10, None).await.status(), 409);

    let balanced = "SELECT 1 FROM accounts WHERE balance = \
        (SELECT SUM(amount) FROM deposits WHERE owner = accounts.owner) - \
        (SELECT SUM(amount) FROM withdrawals WHERE owner = accounts.owner)";
    assert_eq!(db.fetch_all(balanced).await.unwrap().len(), 3);
}

/// 200 withdrawals of 7 from 1,000, each sent to both instances at once.
async fn racing_withdrawals_never_overdraw(banks: [&Bank; 2]) {
    banks[0].post("/deposits", "racer", "d", 1000, None).await;
    let withdrawals = (0..200).map(|number| {
        let ([first, second], id) = (banks.map(Bank::clone), format!("w{number}"));
        async move {
            let (one, other) = tokio::join!(
                first.post("/withdrawals", "racer", &id, 7, None),
                second.post("/withdrawals", "racer", &id, 7, None),
            );
            assert_eq!((one.status(), one.body()), (other.status(), other.body()));
            one
        }
    });
    let replies = JoinSet::from_iter(withdrawals).join_all().await;
    let (booked, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|r| r.status() == 200);
    assert!(refused.iter().all(|reply| reply.status() == 422), "{refused:?}");
    let balances =
        BTreeSet::from_iter(booked.iter().map(|r| r.body()["balance"].as_i64().unwrap()));
    assert_eq!(balances, BTreeSet::from_iter((1..=142).map(|count| 1000 - 7 * count)));
    assert_eq!(booked.len(), 142);
    assert_eq!(banks[1].account("racer").await.body()["balance"], 6);
}

async fn a_stale_version_is_refused_and_leaves_the_key_usable(bank: &Bank) {
    let etag = async || bank.account("tabs").await.headers()["etag"].to_str().unwrap().to_owned();
    bank.post("/deposits", "tabs", "d1", 50, None).await;
    let stale = etag().await;
    bank.post("/deposits", "tabs", "d2", 50, None).await;
    let current = etag().await;

    for wrong in [&stale, &format!("W/{current}"), "2", ""] {
        let reply = bank.post("/withdrawals", "tabs", "w", 10, Some(wrong)).await;
        assert_eq!(reply.status(), 412, "If-Match: {wrong}");
    }
    for _ in 0..2 {
        let reply = bank.post("/withdrawals", "tabs", "w", 10, Some(&current)).await;
        assert_eq!(reply.body(), &json!({ "balance": 90, "version": 3 }));
    }
}

async fn a_second_click_is_refused_during_the_cooldown(bank: &Bank) {
    bank.post("/deposits", "clicker", "d", 100, None).await;
    for (id, status) in [("first", 200), ("second", 429), ("first", 200)] {
        assert_eq!(bank.post("/withdrawals", "clicker", id, 10, None).await.status(), status);
    }
    assert_eq!(bank.account("clicker").await.body()["balance"], 90);
}

async fn bad_requests_book_nothing(bank: &Bank) {
    for (id, amount) in [("x", 0), ("x", -5), ("x", i64::MAX), ("", 1)] {
        assert_eq!(bank.post("/withdrawals", "tabs", id, amount, None).await.status(), 400);
    }
    assert_eq!(bank.post("/deposits", "stranger", "x", 1, None).await.status(), 401);
    assert_eq!(bank.account("stranger").await.status(), 401);
    assert_eq!(bank.post("/withdrawals", "nobody", "x", 1, None).await.status(), 422);
    assert_eq!(bank.account("tabs").await.body()["balance"], 90);
}

#[derive(Clone)]
struct Bank {
    address: String,
    client: Client<HttpConnector, Body>,
}

impl Bank {
    /// Runs this binary again, where `on_sqlite` calls `main`.
    fn start(url: &str, cooldown_ms: u32) -> (Process, Self) {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "tests::on_sqlite", "--nocapture"]).stdout(Stdio::piped());
        command.env(IS_SERVER, "1").env("DATABASE_URL", url).env("PORT", "0");
        let users =
            ["racer", "tabs", "clicker", "nobody"].map(|user| format!("{user}:{user}-token"));
        command.env("USERS", users.join(","));
        let mut process = Process::start(command.env("COOLDOWN_MS", cooldown_ms.to_string()));
        let address = BufReader::new(process.child().stdout.as_mut().unwrap())
            .lines()
            .find_map(|line| Some(line.ok()?.split_once("listening on ")?.1.to_owned()))
            .expect("the bank prints its address");
        (process, Self { address, client: Client::builder(TokioExecutor::new()).build_http() })
    }

    async fn account(&self, user: &str) -> Response<Value> {
        let request = Request::get(format!("{}/account", self.address))
            .header("authorization", format!("Bearer {user}-token"));
        self.send(request.body(Body::empty()).unwrap()).await
    }

    /// Retries, as a client should, for as long as the refusal is a passing one.
    async fn post(
        &self,
        path: &str,
        user: &str,
        request_id: &str,
        amount: i64,
        if_match: Option<&str>,
    ) -> Response<Value> {
        for attempt in 1..=60 {
            let mut request = Request::post(format!("{}{path}", self.address))
                .header("authorization", format!("Bearer {user}-token"))
                .header("content-type", "application/json");
            if let Some(etag) = if_match {
                request = request.header("if-match", etag);
            }
            let body = json!({ "request_id": request_id, "amount": amount }).to_string();
            let reply = self.send(request.body(body.into()).unwrap()).await;
            let code = reply.body()["code"].as_str();
            if !matches!(code, Some("in-flight" | "busy" | "store-unavailable")) {
                return reply;
            }
            // Without a growing pause, the retries take the database's time from the withdrawals.
            let pause = rand::random_range(0..500 * attempt.min(10));
            tokio::time::sleep(std::time::Duration::from_millis(pause)).await;
        }
        panic!("the bank gave no final answer");
    }

    async fn send(&self, request: Request<Body>) -> Response<Value> {
        let (head, body) = self.client.request(request).await.unwrap().into_parts();
        let body = to_bytes(Body::new(body), usize::MAX).await.unwrap();
        Response::from_parts(head, serde_json::from_slice(&body).unwrap())
    }
}
