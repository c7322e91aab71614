//! The bank's handlers, and the three defences around a withdrawal.

use std::time::Duration;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use headers::{HeaderMapExt, IfMatch};
use sqlx::{AssertSqlSafe, Database, Executor, Pool, query, query_as};
use tower_once::{BoxError, Identity, LockLayer, OnceLayer, Scope, Tx};

use super::{Db, ON_KNOWN_OWNER, SCHEMA, SqlStore};
use crate::api::{Account, Refusal, Transfer};
use crate::sign_in::User;

/// A burst of requests queues for the pool, or for SQLite's one writer.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn app(url: &str, cooldown: Duration) -> Result<(Router, OnceLayer), BoxError> {
    let pool = Pool::<Db>::connect(url).await?;
    pool.execute(SCHEMA).await?;
    let store = SqlStore::new(pool.clone());
    store.migrate().await?;

    let user = || Scope::extension(|user: &User| user.0.clone());

    // Defence 1, against the same request sent twice. Its record commits with the booking, so a
    // retry is safe after a timeout or a crash. The record lasts a day; after that, the unique key
    // on (owner, request_id) still refuses a second booking.
    let once = OnceLayer::builder(store.clone(), user())
        .transactional()
        .store_timeout(STORE_TIMEOUT)
        .identity(Identity::Key)
        .key_from(|_, body| Some(serde_json::from_slice::<Transfer>(body).ok()?.request_id))
        .build()?;

    // Defence 2, against a double click that makes two request ids. One withdrawal of a user runs
    // at a time, and the next is refused during the cooldown. It sits inside `once`, so a retry of
    // the same request is replayed, not refused.
    let lock = LockLayer::builder(store, user())
        .name("withdraw")
        .wait(Duration::from_secs(1))
        .cooldown(cooldown)
        .store_timeout(STORE_TIMEOUT)
        .build()?;

    let app = Router::new()
        .route("/account", get(show))
        .route("/deposits", post(deposit))
        .route("/withdrawals", post(withdraw).route_layer(lock))
        .route_layer(once.clone())
        .with_state(pool);
    Ok((app, once))
}

async fn show(
    State(pool): State<Pool<Db>>,
    Extension(User(owner)): Extension<User>,
) -> Result<Account, Refusal> {
    Ok(account(&pool, &owner).await?)
}

async fn deposit(
    tx: Tx<Db>,
    Extension(User(owner)): Extension<User>,
    Json(transfer): Json<Transfer>,
) -> Result<Account, Refusal> {
    transfer.check()?;
    let mut db = tx.lock().await?;
    query(sql("INSERT INTO deposits (owner, request_id, amount) VALUES (?, ?, ?)"))
        .bind(&owner)
        .bind(&transfer.request_id)
        .bind(transfer.amount)
        .execute(&mut *db)
        .await?;
    let credit = format!(
        "INSERT INTO accounts (owner, balance, version) VALUES (?, ?, 1) {ON_KNOWN_OWNER} \
         balance = accounts.balance + ?, version = accounts.version + 1"
    );
    query(sql(&credit))
        .bind(&owner)
        .bind(transfer.amount)
        .bind(transfer.amount)
        .execute(&mut *db)
        .await?;
    Ok(account(&mut *db, &owner).await?)
}

async fn withdraw(
    tx: Tx<Db>,
    Extension(User(owner)): Extension<User>,
    headers: HeaderMap,
    Json(transfer): Json<Transfer>,
) -> Result<Account, Refusal> {
    transfer.check()?;
    let mut db = tx.lock().await?;
    query(sql("INSERT INTO withdrawals (owner, request_id, amount) VALUES (?, ?, ?)"))
        .bind(&owner)
        .bind(&transfer.request_id)
        .bind(transfer.amount)
        .execute(&mut *db)
        .await?;

    // Defence 3, against a decision made on a stale balance, as in a second tab. The update takes
    // only the version that the client saw. Unlike the lock, this rests on no lease.
    let mut version = None;
    if let Some(wanted) = headers.typed_get::<IfMatch>().filter(|wanted| !wanted.is_any()) {
        let seen = account(&mut *db, &owner).await?;
        if !seen.etag().parse().is_ok_and(|etag| wanted.precondition_passes(&etag)) {
            return Err(Refusal::Changed);
        }
        if seen.balance < transfer.amount {
            return Err(Refusal::InsufficientFunds);
        }
        version = Some(seen.version);
    }
    let debit = "UPDATE accounts SET balance = balance - ?, version = version + 1 \
                 WHERE owner = ? AND balance >= ? AND version = COALESCE(?, version)";
    let debited = query(sql(debit))
        .bind(transfer.amount)
        .bind(&owner)
        .bind(transfer.amount)
        .bind(version)
        .execute(&mut *db)
        .await?;
    match (debited.rows_affected(), version) {
        (0, Some(_)) => Err(Refusal::Changed),
        (0, None) => Err(Refusal::InsufficientFunds),
        _ => Ok(account(&mut *db, &owner).await?),
    }
}

async fn account(db: impl Executor<'_, Database = Db>, owner: &str) -> sqlx::Result<Account> {
    let select = query_as(sql("SELECT balance, version FROM accounts WHERE owner = ?"));
    let (balance, version) = select.bind(owner).fetch_optional(db).await?.unwrap_or_default();
    Ok(Account { balance, version })
}

/// PostgreSQL numbers its placeholders.
fn sql(text: &str) -> AssertSqlSafe<String> {
    let placeholders = if Db::NAME == "PostgreSQL" { text.matches('?').count() } else { 0 };
    let number = |text: String, place| text.replacen('?', &format!("${place}"), 1);
    AssertSqlSafe((1..=placeholders).fold(text.to_owned(), number))
}
