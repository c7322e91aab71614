//! The transactional layer against one hand-written transaction, on MariaDB and PostgreSQL.
//!
//! `cargo bench --bench sql --features mysql,postgres [-- mariadb | postgres]`
//!
//! Both contenders are axum routes that insert the same business row, each through a pool of its
//! own with sqlx's defaults. The servers are started here, with their default settings.

use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::routing::post;
use http::{HeaderMap, Request};
use sqlx::{AssertSqlSafe, Executor, Pool, query, query_scalar};
use tokio::task::JoinSet;
use tower::ServiceExt;
use tower_once::store::{MySqlStore, PostgresStore};
use tower_once::{OnceLayer, Scope, Tx};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_secs(1);
const CLIENTS: [usize; 3] = [1, 8, 32];
/// With as many as this, the large store is compared with the small one.
const CLIENTS_AT_SCALE: usize = 8;
const SMALL: u64 = 100_000;
const LARGE: u64 = 1_000_000;
const ANSWER: &str = r#"{"status":"booked"}"#;

/// Sets up a database, and gives its two contenders and a way to count the business rows.
///
/// `$fill` is the SQL that makes stored rows from `numbers`. The keys are spread evenly, so that
/// a new one falls anywhere among them.
macro_rules! contenders {
    ($db:ty, $store:ty, $url:expr, $stored:expr, $placeholders:literal, $fill:expr) => {{
        const BOOK: &str =
            concat!("INSERT INTO bookings (owner, request_id) VALUES ", $placeholders);
        const MARK: &str =
            concat!("INSERT INTO requests (owner, request_id) VALUES ", $placeholders);

        async fn by_hand(State(pool): State<Pool<$db>>, headers: HeaderMap) -> &'static str {
            let (owner, key) = owner_and_key(&headers);
            let mut tx = pool.begin().await.unwrap();
            query(MARK).bind(owner).bind(key).execute(&mut *tx).await.unwrap();
            query(BOOK).bind(owner).bind(key).execute(&mut *tx).await.unwrap();
            tx.commit().await.unwrap();
            ANSWER
        }

        async fn layered(tx: Tx<$db>, headers: HeaderMap) -> &'static str {
            let (owner, key) = owner_and_key(&headers);
            let mut db = tx.lock().await.unwrap();
            query(BOOK).bind(owner).bind(key).execute(&mut *db).await.unwrap();
            ANSWER
        }

        let connect = async || Pool::<$db>::connect(&$url).await.unwrap();
        let (admin, store) = (connect().await, <$store>::new(connect().await));
        store.migrate().await.unwrap();
        admin.execute(TABLES).await.unwrap();
        for statement in $fill(&numbers($stored), u64::from(u32::MAX) / $stored) {
            admin.execute(AssertSqlSafe(statement)).await.unwrap();
        }
        let count = async move |table: &str| -> u64 {
            let count = AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}"));
            query_scalar::<_, i64>(count).fetch_one(&admin).await.unwrap().unsigned_abs()
        };
        assert_eq!((count("tower_once").await, count("requests").await), ($stored, $stored));

        // A stall of the disk should slow a round down, not end the run.
        let once = OnceLayer::builder(store, Scope::header("x-user"))
            .transactional()
            .store_timeout(Duration::from_secs(30));
        let by_hand = Router::new().route("/", post(by_hand)).with_state(connect().await);
        let layered = Router::new().route("/", post(layered)).layer(once.build().unwrap());
        (Contender::new(by_hand), Contender::new(layered), count)
    }};
}

macro_rules! benchmark {
    ($name:literal, $server:ty, $db:ty, $store:ty, $placeholders:literal, $fill:expr) => {{
        let server = <$server>::start().await;
        let (mut by_hand, mut layered, count) =
            contenders!($db, $store, server.url(), SMALL, $placeholders, $fill);
        for clients in CLIENTS {
            let [base, ours] = race([&mut by_hand, &mut layered], clients).await;
            report(&format!("{}, {clients} clients: layer / by hand", $name), &ours, &base);
        }
        assert_eq!(count("bookings").await, by_hand.booked + layered.booked);
        assert_eq!(count("tower_once").await, SMALL + layered.booked);
        drop(server);

        // A server for each size, so that they share no cache.
        let servers = tokio::join!(<$server>::start(), <$server>::start());
        let mut small = contenders!($db, $store, servers.0.url(), SMALL, $placeholders, $fill);
        let mut large = contenders!($db, $store, servers.1.url(), LARGE, $placeholders, $fill);
        let all = [&mut small.0, &mut large.0, &mut small.1, &mut large.1];
        let [base_small, base_large, ours_small, ours_large] = race(all, CLIENTS_AT_SCALE).await;
        report(&format!("{}, layer: {LARGE} / {SMALL} stored", $name), &ours_large, &ours_small);
        report(&format!("{}, by hand: {LARGE} / {SMALL} stored", $name), &base_large, &base_small);
        assert_eq!(small.2("bookings").await, small.0.booked + small.1.booked);
        assert_eq!(large.2("bookings").await, large.0.booked + large.1.booked);
    }};
}

#[tokio::main]
async fn main() {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let wants = |name: &str| filter.as_ref().is_none_or(|filter| name.contains(filter));
    if wants("mariadb") {
        benchmark!("MariaDB", testbed::MariaDb, sqlx::MySql, MySqlStore, "(?, ?)", fill_mariadb);
    }
    if wants("postgres") {
        use sqlx::Postgres as Db;
        benchmark!("PostgreSQL", testbed::Postgres, Db, PostgresStore, "($1, $2)", fill_postgres);
    }
}

const TABLES: &str = "
    CREATE TABLE bookings (id SERIAL PRIMARY KEY, owner VARCHAR(32), request_id VARCHAR(32));
    CREATE TABLE requests (owner VARCHAR(32), request_id VARCHAR(32), PRIMARY KEY (owner, request_id));
    CREATE TABLE digits (d BIGINT);
    INSERT INTO digits VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)";

/// A table of `n` from zero to just below `count`, which is a power of ten.
fn numbers(count: u64) -> String {
    let places = || 0..count.ilog10();
    let terms = Vec::from_iter(places().map(|place| format!("p{place}.d * {}", 10_u64.pow(place))));
    let tables = Vec::from_iter(places().map(|place| format!("digits p{place}")));
    format!("(SELECT {} AS n FROM {}) AS numbers", terms.join(" + "), tables.join(", "))
}

/// The values are as long as a real record of [`ANSWER`], and expire in the next day.
fn fill_mariadb(numbers: &str, step: u64) -> [String; 2] {
    let prefix = format!("LOWER(LPAD(HEX(n * {step}), 8, '0'))");
    [
        format!(
            "INSERT INTO tower_once SELECT UNHEX(CONCAT({prefix}, LEFT(SHA2(n, 256), 56))), \
             REPEAT('x', 120), (UNIX_TIMESTAMP() + 3600) * 1000 + n FROM {numbers} ORDER BY n"
        ),
        format!("INSERT INTO requests SELECT {prefix}, MD5(n) FROM {numbers} ORDER BY n"),
    ]
}

fn fill_postgres(numbers: &str, step: u64) -> [String; 4] {
    let prefix = format!("lpad(to_hex(n * {step}), 8, '0')");
    [
        format!(
            "INSERT INTO tower_once SELECT decode(rpad({prefix}, 64, md5(n::text)), 'hex'), \
             repeat('x', 120)::bytea, (date_part('epoch', now()) + 3600) * 1000 + n \
             FROM {numbers} ORDER BY n"
        ),
        format!("INSERT INTO requests SELECT {prefix}, md5(n::text) FROM {numbers} ORDER BY n"),
        "VACUUM ANALYZE".to_owned(),
        "CHECKPOINT".to_owned(),
    ]
}

fn owner_and_key(headers: &HeaderMap) -> (&str, &str) {
    (headers["x-user"].to_str().unwrap(), headers["idempotency-key"].to_str().unwrap())
}

struct Contender {
    app: Router,
    booked: u64,
}

impl Contender {
    fn new(app: Router) -> Self {
        Self { app: app.with_state(()), booked: 0 }
    }

    /// Gives requests a second.
    async fn round(&mut self, clients: usize) -> f64 {
        let started = Instant::now();
        let clients = (0..clients).map(|_| submit_until(self.app.clone(), started + ROUND));
        let booked: u64 = JoinSet::from_iter(clients).join_all().await.iter().sum();
        self.booked += booked;
        booked as f64 / started.elapsed().as_secs_f64()
    }
}

async fn submit_until(app: Router, deadline: Instant) -> u64 {
    let mut booked = 0;
    while Instant::now() < deadline {
        let request = Request::post("/")
            .header("x-user", format!("{:08x}", rand::random::<u32>()))
            .header("idempotency-key", format!("{:032x}", rand::random::<u128>()))
            .header("content-type", "application/json")
            .body(Body::from(r#"{"amount":10}"#));
        let response = app.clone().oneshot(request.unwrap()).await.unwrap();
        assert_eq!(to_bytes(response.into_body(), usize::MAX).await.unwrap(), ANSWER);
        booked += 1;
    }
    booked
}

/// The contenders take turns, so that a noisy moment falls on all. The first round warms up.
async fn race<const N: usize>(mut all: [&mut Contender; N], clients: usize) -> [Vec<f64>; N] {
    let mut rates = [const { Vec::new() }; N];
    for round in 0..=ROUNDS {
        for (contender, rates) in all.iter_mut().zip(&mut rates) {
            let rate = contender.round(clients).await;
            rates.extend((round > 0).then_some(rate));
        }
    }
    rates
}

fn report(title: &str, ours: &[f64], base: &[f64]) {
    let sorted = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        values
    };
    let ratios = sorted(ours.iter().zip(base).map(|(ours, base)| ours / base).collect());
    let [ours, base] = [ours, base].map(|rates| sorted(rates.to_vec())[ROUNDS / 2]);
    let (low, median, high) = (ratios[0], ratios[ROUNDS / 2], ratios[ROUNDS - 1]);
    println!("{title:<48} {median:.2} ({low:.2} to {high:.2})  {ours:.0} / {base:.0} a second");
}
