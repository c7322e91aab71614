//! More transactions than a pool of 10 can serve. The control is a hand-written transaction.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::routing::post;
use http::{HeaderMap, Request};
use sqlx::{Executor, MySql, Pool, Postgres, query, query_scalar};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::ServiceExt;
use tower_once::store::{MySqlStore, PostgresStore};
use tower_once::{OnceLayer, Scope, Tx, TxError};

const WORK: Duration = Duration::from_millis(20);
const LOAD: Duration = Duration::from_secs(12);
const BETWEEN_ARRIVALS: Duration = Duration::from_micros(1250);
const PATIENCE: Duration = Duration::from_secs(3);
/// The service has recovered once it answers as quickly as this.
const PROMPT: Duration = Duration::from_millis(250);
const CROWD: usize = 2_000;

const TABLES: &str = "CREATE TABLE bookings (request_id VARCHAR(32));
    CREATE TABLE requests (request_id VARCHAR(32) PRIMARY KEY)";

static RUNS: AtomicUsize = AtomicUsize::new(0);

/// Gives the route, and a way to count its bookings which checks that none is there twice.
macro_rules! app {
    ($db:ty, $store:ty, $url:expr, $value:literal, $is_layered:expr) => {{
        const BOOK: &str = concat!("INSERT INTO bookings VALUES ", $value);
        const MARK: &str = concat!("INSERT INTO requests VALUES ", $value);

        async fn by_hand(State(pool): State<Pool<$db>>, headers: HeaderMap) {
            let mut tx = pool.begin().await.unwrap();
            query(MARK).bind(key(&headers)).execute(&mut *tx).await.unwrap();
            query(BOOK).bind(key(&headers)).execute(&mut *tx).await.unwrap();
            work().await;
            tx.commit().await.unwrap();
        }

        async fn layered(tx: Tx<$db>, headers: HeaderMap) -> Result<(), TxError> {
            query(BOOK).bind(key(&headers)).execute(&mut *tx.lock().await?).await.unwrap();
            work().await;
            Ok(())
        }

        let pool = Pool::<$db>::connect(&$url).await.unwrap();
        let store = <$store>::new(pool.clone());
        store.migrate().await.unwrap();
        pool.execute(TABLES).await.unwrap();
        let once = OnceLayer::builder(store, Scope::shared()).transactional().build().unwrap();
        let route = if $is_layered { post(layered).layer(once) } else { post(by_hand) };
        let app: Router = Router::new().route("/", route).with_state(pool.clone());
        let bookings = async move || {
            let count = async |sql| query_scalar::<_, i64>(sql).fetch_one(&pool).await.unwrap();
            let twice = "SELECT COUNT(*) - COUNT(DISTINCT request_id) FROM bookings";
            assert_eq!(count(twice).await, 0);
            count("SELECT COUNT(*) FROM bookings").await.unsigned_abs() as usize
        };
        (app, bookings)
    }};
}

fn key(headers: &HeaderMap) -> &str {
    headers["idempotency-key"].to_str().unwrap()
}

async fn work() {
    RUNS.fetch_add(1, Relaxed);
    sleep(WORK).await;
}

/// Whether it succeeded. Dropping the future is what a server does when its client leaves.
async fn submit(app: Router) -> bool {
    let request =
        Request::post("/").header("idempotency-key", format!("{:x}", rand::random::<u128>()));
    app.oneshot(request.body(Body::empty()).unwrap()).await.unwrap().status().is_success()
}

/// PostgreSQL, with 800 arrivals a second whose clients leave after 3 s.
pub async fn spike(is_layered: bool) -> String {
    let server = testbed::Postgres::start().await;
    let (app, bookings) = app!(Postgres, PostgresStore, server.url(), "($1)", is_layered);
    let (start, mut clients) = (Instant::now(), JoinSet::new());
    for arrival in (0..).map(|count| count * BETWEEN_ARRIVALS).take_while(|at| *at < LOAD) {
        sleep_until(start + arrival).await;
        let answer = timeout(PATIENCE, submit(app.clone()));
        clients.spawn(async move { (answer.await.ok(), start.elapsed()) });
    }
    let end = Instant::now();
    while timeout(PROMPT, submit(app.clone())).await != Ok(true) {
        assert!(end.elapsed() < 5 * LOAD, "it does not recover");
    }
    let (recovery, answers) = (end.elapsed(), clients.join_all().await);
    let count = |wanted| answers.iter().filter(|(answer, _)| *answer == wanted).count();
    let (successes, refusals, left) = (count(Some(true)), count(Some(false)), count(None));
    let last_third = LOAD * 2 / 3..LOAD;
    let late =
        answers.iter().filter(|(answer, at)| *answer == Some(true) && last_third.contains(at));
    assert!(bookings().await >= successes);
    format!(
        "{successes} successes ({} in the last third), {refusals} refusals, {left} left, {} ran; \
         recovered in {recovery:.2?}",
        late.count(),
        RUNS.load(Relaxed)
    )
}

/// MariaDB, with 2,000 clients that each send again as soon as they have an answer.
pub async fn crowd(is_layered: bool) -> String {
    let server = testbed::MariaDb::start().await;
    let (app, bookings) = app!(MySql, MySqlStore, server.url(), "(?)", is_layered);
    let start = Instant::now();
    let client = |app: Router| async move {
        let mut answers = Vec::new();
        while start.elapsed() < LOAD / 2 {
            answers.push(submit(app.clone()).await);
        }
        answers
    };
    let clients: JoinSet<_> = (0..CROWD).map(|_| client(app.clone())).collect();
    let answers = clients.join_all().await.concat();
    let successes = answers.iter().filter(|is_success| **is_success).count();
    let rate = successes as f64 / start.elapsed().as_secs_f64();
    assert!(bookings().await >= successes);
    format!("{rate:.0} successes a second, {} refusals", answers.len() - successes)
}
