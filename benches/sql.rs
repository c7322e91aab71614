//! The transactional mode against hand-written transactions, on MariaDB and PostgreSQL.
//!
//! `cargo bench --bench sql --features mysql,postgres [-- WORD...]`
//!
//! The words choose servers (`mariadb`, `postgres`) and parts (`1`, `8` or `32` clients, `delay`,
//! `scale`). Every contender is an axum route that inserts the same business row, through a pool
//! of its own with sqlx's defaults. The servers are started here, with their default settings.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use http::{HeaderMap, Request};
use rand::seq::SliceRandom;
use sqlx::{AssertSqlSafe, Executor, Pool, query, query_scalar};
use tokio::task::JoinSet;
use tower::ServiceExt;
use tower_once::store::{MySqlStore, PostgresStore};
use tower_once::{Completion, OnceLayer, Scope, Tx};

/// Many short rounds, since the speed of a shared machine changes from one second to the next.
const ROUNDS: usize = 61;
const WARM_UP: usize = 4;
const ROUND: Duration = Duration::from_millis(200);
const CLIENTS: [usize; 3] = [1, 8, 32];
/// Added to each round trip in the part `delay`, which has 32 clients.
const DELAY: Duration = Duration::from_millis(1);
/// With as many as this, the large store is compared with the small one.
const CLIENTS_AT_SCALE: usize = 8;
const SMALL: u64 = 100_000;
const LARGE: u64 = 1_000_000;
const ANSWER: &str = r#"{"status":"booked"}"#;

/// The first two are written by hand. Only the second stores its response, as the layer does.
const CONTENDERS: [&str; 5] = ["bare", "fair", "Tx", "Completion", "Completion as text"];

/// Gives the [`CONTENDERS`] on the database at `$url`.
macro_rules! contenders {
    ($db:ty, $store:ty, $url:expr, [$first:literal, $second:literal, $third:literal]) => {{
        const BOOK: &str =
            concat!("INSERT INTO bookings (owner, request_id) VALUES (", $first, ",", $second, ")");
        const MARK: &str =
            concat!("INSERT INTO requests (owner, request_id) VALUES (", $first, ",", $second, ")");
        const STORE: &str = concat!(
            "UPDATE requests SET response = ",
            $first,
            " WHERE owner = ",
            $second,
            " AND request_id = ",
            $third,
        );

        async fn by_hand<const STORES: bool>(
            State(pool): State<Pool<$db>>,
            headers: HeaderMap,
        ) -> &'static str {
            let (owner, key) = owner_and_key(&headers);
            let mut tx = pool.begin().await.unwrap();
            query(MARK).bind(owner).bind(key).execute(&mut *tx).await.unwrap();
            query(BOOK).bind(owner).bind(key).execute(&mut *tx).await.unwrap();
            if STORES {
                query(STORE).bind(ANSWER).bind(owner).bind(key).execute(&mut *tx).await.unwrap();
            }
            tx.commit().await.unwrap();
            ANSWER
        }

        async fn with_tx(tx: Tx<$db>, headers: HeaderMap) -> &'static str {
            let (owner, key) = owner_and_key(&headers);
            let mut db = tx.lock().await.unwrap();
            query(BOOK).bind(owner).bind(key).execute(&mut *db).await.unwrap();
            ANSWER
        }

        async fn with_completion<const AS_TEXT: bool>(
            completion: Completion,
            State(pool): State<Pool<$db>>,
            headers: HeaderMap,
        ) -> Response {
            let (owner, key) = owner_and_key(&headers);
            let mut tx = pool.begin().await.unwrap();
            query(BOOK).bind(owner).bind(key).execute(&mut *tx).await.unwrap();
            let done = completion.with(ANSWER.into_response()).await.unwrap();
            if AS_TEXT {
                tx.execute(AssertSqlSafe(done.sql())).await.unwrap();
            } else {
                done.execute(&mut *tx).await.unwrap();
            }
            tx.commit().await.unwrap();
            done.into_response()
        }

        let url = $url;
        let connect = async || Pool::<$db>::connect(&url).await.unwrap();
        // A stall of the disk should slow a round down, not end the run.
        let once = async || {
            let once = OnceLayer::builder(<$store>::new(connect().await), Scope::header("x-user"));
            once.transactional().store_timeout(Duration::from_secs(30)).build().unwrap()
        };
        [
            post(by_hand::<false>).with_state(connect().await),
            post(by_hand::<true>).with_state(connect().await),
            post(with_tx).layer(once().await),
            post(with_completion::<false>).layer(once().await).with_state(connect().await),
            post(with_completion::<true>).layer(once().await).with_state(connect().await),
        ]
        .map(|route| Contender::new(Router::new().route("/", route)))
    }};
}

/// `$fill` is the SQL that makes stored rows from `numbers`. The keys are spread evenly, so that
/// a new one falls anywhere among them.
macro_rules! benchmark {
    ($name:literal, $server:ty, $db:ty, $store:ty, $placeholders:tt, $fill:expr) => {{
        let start = async |stored: u64| {
            let server = <$server>::start().await;
            let admin = Pool::<$db>::connect(&server.url()).await.unwrap();
            <$store>::new(admin.clone()).migrate().await.unwrap();
            admin.execute(TABLES).await.unwrap();
            for statement in $fill(&numbers(stored), u64::from(u32::MAX) / stored) {
                admin.execute(AssertSqlSafe(statement)).await.unwrap();
            }
            (server, admin)
        };
        let on = async |url: String| contenders!($db, $store, url, $placeholders);
        let bookings = async |admin: &Pool<$db>| {
            let count = query_scalar::<_, i64>("SELECT COUNT(*) FROM bookings");
            count.fetch_one(admin).await.unwrap().unsigned_abs()
        };

        let (server, admin) = start(SMALL).await;
        let (mut near, mut far) = (on(server.url()).await, on(delayed(&server.url())).await);
        for clients in CLIENTS.into_iter().filter(|clients| wants(PARTS, &clients.to_string())) {
            compare(
                &format!("{}, {clients} clients", $name),
                &race(near.each_mut(), clients).await,
            );
        }
        if wants(PARTS, "delay") {
            compare(&format!("{}, {DELAY:?} of delay", $name), &race(far.each_mut(), 32).await);
        }
        assert_eq!(bookings(&admin).await, booked(&near) + booked(&far));
        drop(server);

        if wants(PARTS, "scale") {
            // A server for each size, so that they share no cache.
            let servers = tokio::join!(start(SMALL), start(LARGE));
            let (mut small, mut large) = (on(servers.0.0.url()).await, on(servers.1.0.url()).await);
            for at in 1..4 {
                let [base, ours] = race([&mut small[at], &mut large[at]], CLIENTS_AT_SCALE).await;
                let ratio = ratio(&ours, &base);
                println!("{}, {}: {LARGE} against {SMALL} stored: {ratio}", $name, CONTENDERS[at]);
            }
            assert_eq!(bookings(&servers.0.1).await, booked(&small));
            assert_eq!(bookings(&servers.1.1).await, booked(&large));
        }
    }};
}

const SERVERS: &[&str] = &["mariadb", "postgres"];
const PARTS: &[&str] = &["1", "8", "32", "delay", "scale"];

/// Whether the command line names `word`, or names none of its `group`.
fn wants(group: &[&str], word: &str) -> bool {
    let named = Vec::from_iter(std::env::args().filter(|named| group.contains(&named.as_str())));
    named.is_empty() || named.iter().any(|named| named == word)
}

#[tokio::main]
async fn main() {
    if wants(SERVERS, "mariadb") {
        use sqlx::MySql as Db;
        benchmark!("MariaDB", testbed::MariaDb, Db, MySqlStore, ["?", "?", "?"], fill_mariadb);
    }
    if wants(SERVERS, "postgres") {
        use {sqlx::Postgres as Db, testbed::Postgres as Server};
        benchmark!("PostgreSQL", Server, Db, PostgresStore, ["$1", "$2", "$3"], fill_postgres);
    }
}

/// The URL of a proxy that holds back by [`DELAY`] whatever a client sends to the server at `url`.
/// It uses threads, since tokio's timers are too coarse.
fn delayed(url: &str) -> String {
    let address = url.split(['@', '/']).nth(3).unwrap().to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = url.replace(&address, &listener.local_addr().unwrap().to_string());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(&address) else { return };
            relay(client.try_clone().unwrap(), server.try_clone().unwrap(), DELAY);
            relay(server, client, Duration::ZERO);
        }
    });
    url
}

fn relay(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            thread::sleep(delay);
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both)
    });
}

const TABLES: &str = "
    CREATE TABLE bookings (id SERIAL PRIMARY KEY, owner VARCHAR(32), request_id VARCHAR(32));
    CREATE TABLE requests (
        owner VARCHAR(32), request_id VARCHAR(32), response TEXT, PRIMARY KEY (owner, request_id));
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
        format!(
            "INSERT INTO requests SELECT {prefix}, MD5(n), '{ANSWER}' FROM {numbers} ORDER BY n"
        ),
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
        format!(
            "INSERT INTO requests SELECT {prefix}, md5(n::text), '{ANSWER}' FROM {numbers} ORDER BY n"
        ),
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
        Self { app, booked: 0 }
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

/// The contenders take turns in a random order, so that a noisy moment or another's clean-up falls
/// on all. The first rounds warm up.
async fn race<const N: usize>(mut all: [&mut Contender; N], clients: usize) -> [Vec<f64>; N] {
    let mut rates = [const { Vec::new() }; N];
    for round in 0..WARM_UP + ROUNDS {
        let mut order = Vec::from_iter(all.iter_mut().zip(&mut rates));
        order.shuffle(&mut rand::rng());
        for (contender, rates) in order {
            let rate = contender.round(clients).await;
            rates.extend((round >= WARM_UP).then_some(rate));
        }
    }
    rates
}

fn booked(all: &[Contender]) -> u64 {
    all.iter().map(|contender| contender.booked).sum()
}

fn compare(title: &str, rates: &[Vec<f64>; CONTENDERS.len()]) {
    println!("{title:<32} {:>8}  {:<20}  against bare", "a second", "against fair");
    for (name, ours) in CONTENDERS.iter().zip(rates) {
        let (rate, fair, bare) = (sorted(ours.clone())[ROUNDS / 2], &rates[1], &rates[0]);
        println!("  {name:<30} {rate:>8.0}  {:<20}  {}", ratio(ours, fair), ratio(ours, bare));
    }
}

/// The median of the rounds' ratios, and their middle half.
fn ratio(ours: &[f64], base: &[f64]) -> String {
    let ratios = sorted(ours.iter().zip(base).map(|(ours, base)| ours / base).collect());
    format!(
        "{:.2} ({:.2} to {:.2})",
        ratios[ROUNDS / 2],
        ratios[ROUNDS / 4],
        ratios[ROUNDS * 3 / 4]
    )
}

fn sorted(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    values
}
