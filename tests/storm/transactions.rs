//! Handlers whose one row commits together with the record.

use axum::body::Body;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use http::StatusCode;
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Database, Executor, MySql, Pool, Postgres};
use tower_once::{BoxError, Completion, Tx};

use crate::backend::Store;
use crate::ledger::{Effect, Kind, insert};
use crate::work;

pub fn pool<DB: Database>(url: &str) -> Pool<DB> {
    PoolOptions::new().acquire_timeout(std::time::Duration::from_secs(5)).connect_lazy(url).unwrap()
}

/// Inserts through the layer's transaction.
pub fn with_tx(store: Store) -> MethodRouter {
    macro_rules! handler {
        ($database:ident) => {
            post(|tx: Tx<$database>, submit: String| async move {
                let effect = Effect::new(submit.parse().unwrap(), Kind::Charge);
                let booked = async {
                    insert!($database, &mut *tx.lock().await?, effect).await?;
                    work().await;
                    sometimes_fail()?;
                    Ok(effect.receipt.to_string())
                };
                booked.await.map_err(broken)
            })
        };
    }
    if store == Store::MariaDb { handler!(MySql) } else { handler!(Postgres) }
}

/// Inserts in a transaction of its own, on a pool that the layer does not know. It fails before its
/// statement, between that and the commit, and after the commit.
pub fn with_completion(store: Store, url: &str) -> MethodRouter {
    macro_rules! handler {
        ($database:ident) => {{
            let pool = pool::<$database>(url);
            post(|completion: Completion, submit: String| async move {
                let effect = Effect::new(submit.parse().unwrap(), Kind::Charge);
                let booked = async {
                    let mut tx = pool.begin().await?;
                    insert!($database, &mut *tx, effect).await?;
                    work().await;
                    sometimes_fail()?;
                    let response = Response::new(Body::from(effect.receipt.to_string()));
                    let done = completion.with(response).await?;
                    if rand::random() {
                        done.execute(&mut *tx).await?;
                    } else {
                        let text = sqlx::raw_sql(AssertSqlSafe(done.sql().to_owned()));
                        (&mut *tx).execute(text).await?;
                    }
                    work().await;
                    sometimes_fail()?;
                    tx.commit().await?;
                    sometimes_fail()?;
                    Ok(done.into_response())
                };
                booked.await.map_err(broken)
            })
        }};
    }
    if store == Store::MariaDb { handler!(MySql) } else { handler!(Postgres) }
}

pub fn sometimes_fail() -> Result<(), BoxError> {
    if rand::random_ratio(1, 50) { Err("it failed after its insert".into()) } else { Ok(()) }
}

fn broken(_: BoxError) -> StatusCode {
    StatusCode::INTERNAL_SERVER_ERROR
}
