//! Listing 100 doubts among many done records, and what a sweep costs first requests.
//!
//! `cargo bench --bench doubts --features mysql,postgres [-- redis | mariadb | postgres]`
//!
//! The done records are copies of a real one, which the server makes in bulk.

#[path = "common/workload.rs"]
mod workload;

use std::time::{Duration, Instant};

use axum::Router;
use axum::routing::post;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use http::StatusCode;
use sqlx::{AssertSqlSafe, Executor, MySqlPool, PgPool};
use tokio::runtime::{Builder, Runtime};
use tower::ServiceExt;
use tower_once::store::{MySqlStore, PostgresStore, RedisStore, Store};
use tower_once::{OnceLayer, Scope};
use workload::{fresh, keyed, runs, send, shop};

const DOUBTS: usize = 100;
const SIZES: [u64; 2] = [100_000, 1_000_000];
const LISTINGS: usize = 3;
const CLIENTS: usize = 8;
const ROUNDS: usize = 4;
const ROUND: Duration = Duration::from_secs(1);

fn main() {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let _context = runtime.enter();
    let all: [(_, fn(&Runtime)); 3] =
        [("redis", redis), ("mariadb", mariadb), ("postgres", postgres)];
    for (name, run) in all {
        if filter.as_ref().is_none_or(|filter| name.contains(filter)) {
            println!("{name}");
            run(&runtime);
        }
    }
}

fn redis(runtime: &Runtime) {
    const COPY: &str = "local value = redis.call('GET', KEYS[1])
        for n = ARGV[1], ARGV[1] + 9999 do
          local hex = redis.sha1hex(n)
          redis.call('SET', 'once:' .. hex .. hex:sub(1, 24), value, 'EX', 3600)
        end";
    const CLEAR: &str =
        "for _, key in ipairs(redis.call('KEYS', ARGV[1])) do redis.call('DEL', key) end";
    let pattern = format!("once:{}", "[0-9a-f]".repeat(64));
    let server = runtime.block_on(testbed::Redis::start());
    // A journal would write back what `clear` removes.
    let store = RedisStore::builder().journal_bytes(0).connect(server.url());
    let store = runtime.block_on(store).unwrap();
    // The store holds new claims for a moment after it notices a flush, so its canary stays.
    let clear = async || drop(server.run(&["EVAL", CLEAR, "0", &pattern]).await);
    measure(runtime, store, clear, async |count| {
        let record = server.run(&["KEYS", &pattern]).await;
        for first in (0..count).step_by(10_000) {
            server.run(&["EVAL", COPY, "1", record.trim(), &first.to_string()]).await;
        }
        server.records().await.try_into().unwrap()
    });
}

/// InnoDB keeps rows in the order of their ids, so loading them in that order changes little.
fn mariadb(runtime: &Runtime) {
    let server = runtime.block_on(testbed::MariaDb::start());
    let pool = MySqlPool::connect_lazy(&server.url()).unwrap();
    let store = MySqlStore::new(pool.clone());
    runtime.block_on(store.migrate()).unwrap();
    let clear = async || _ = pool.execute("TRUNCATE tower_once").await.unwrap();
    measure(runtime, store, clear, async |count| {
        let step = u64::from(u32::MAX) / count;
        let copy = format!(
            "SELECT value, expires_at INTO @value, @expiry FROM tower_once;
            INSERT INTO tower_once SELECT UNHEX(CONCAT(LPAD(HEX(seq * {step}), 8, '0'), \
            LEFT(SHA2(seq, 256), 56))), @value, @expiry + seq FROM seq_1_to_{count}"
        );
        pool.execute(AssertSqlSafe(copy)).await.unwrap();
        sqlx::query_scalar("SELECT COUNT(*) FROM tower_once").fetch_one(&pool).await.unwrap()
    });
}

/// The rows lie in no order, as real ones do.
fn postgres(runtime: &Runtime) {
    let server = runtime.block_on(testbed::Postgres::start());
    let pool = PgPool::connect_lazy(&server.url()).unwrap();
    let store = PostgresStore::new(pool.clone());
    runtime.block_on(store.migrate()).unwrap();
    let clear = async || _ = pool.execute("TRUNCATE tower_once").await.unwrap();
    measure(runtime, store, clear, async |count| {
        let copy = format!(
            "INSERT INTO tower_once SELECT sha256(int8send(n)), value, expires_at + n \
             FROM tower_once, generate_series(1, {count}) AS n"
        );
        for statement in [&copy, "VACUUM ANALYZE", "CHECKPOINT"] {
            pool.execute(AssertSqlSafe(statement)).await.unwrap();
        }
        sqlx::query_scalar("SELECT COUNT(*) FROM tower_once").fetch_one(&pool).await.unwrap()
    });
}

/// `copy` adds so many copies of the only record, and counts the records.
fn measure(
    runtime: &Runtime,
    store: impl Store,
    clear: impl AsyncFn(),
    copy: impl AsyncFn(u64) -> i64,
) {
    // A stall of the disk should show in the figures, not end the run.
    let once = OnceLayer::builder(store, Scope::header("x-user")).store_timeout(30 * ROUND);
    let once = once.build().unwrap();
    let app = shop().layer(once.clone()).with_state(());
    let failing = Router::new().route("/orders", post(StatusCode::BAD_GATEWAY)).layer(once.clone());

    let [small, large] = SIZES.map(|size| {
        runtime.block_on(async {
            clear().await;
            send(&mut app.clone(), keyed(fresh())).await;
            assert_eq!(copy(size).await.unsigned_abs(), size + 1);
            for _ in 0..DOUBTS {
                failing.clone().oneshot(keyed(fresh())).await.unwrap();
            }
        });
        let mut listings = [(); LISTINGS].map(|()| list(runtime, &once));
        listings.sort();
        let (time, heap) = listings[LISTINGS / 2];
        println!("  listed among {size}: {time:.2?}, with {} KiB of heap at most", heap >> 10);
        time
    });
    println!("  {:.1} times as slow among ten times as many", large.div_duration_f64(small));
    println!("  at that rate, 100 million records take {:.0?}", large * 100);

    let (mut quiet, mut sweeping) = (Vec::new(), Vec::new());
    runtime.block_on(async {
        for _ in 0..ROUNDS {
            quiet.extend(first_requests(&app).await);
            tokio::select! {
                times = first_requests(&app) => sweeping.extend(times),
                () = sweep_again_and_again(&once) => {}
            }
        }
    });
    for (name, mut times) in [("with no sweep", quiet), ("during a sweep", sweeping)] {
        times.sort();
        let (p99, rate) = (times[times.len() * 99 / 100], times.len() / ROUNDS);
        println!("  first requests {name}: p99 {p99:.2?}, {rate} a second");
    }
}

/// Gives the time, and the most bytes that were allocated at once.
fn list(runtime: &Runtime, once: &OnceLayer) -> (Duration, u64) {
    let start = Instant::now();
    let heap = allocation_counter::measure(|| {
        let count = once.doubts().try_fold(0, async |count, _| Ok(count + 1));
        assert_eq!(runtime.block_on(count).unwrap(), DOUBTS);
    });
    (start.elapsed(), heap.bytes_max)
}

async fn sweep_again_and_again(once: &OnceLayer) {
    loop {
        assert_eq!(once.sweep().await.unwrap().found, DOUBTS as u64);
    }
}

/// The time of each request in one round.
async fn first_requests(app: &Router) -> Vec<Duration> {
    let (runs_before, end) = (runs(), Instant::now() + ROUND);
    let client = async |_| {
        let (mut app, mut times) = (app.clone(), Vec::new());
        while Instant::now() < end {
            let start = Instant::now();
            send(&mut app, keyed(fresh())).await;
            times.push(start.elapsed());
        }
        times
    };
    let times = join_all((0..CLIENTS).map(client)).await.concat();
    assert_eq!(runs() - runs_before, times.len() as u64);
    times
}
