use axum::{extract::State, response::IntoResponse, response::Response};
use deadpool_postgres::Pool;
use tower_once::Completion;

use crate::AppError;

pub async fn order(
    completion: Completion,
    State(pool): State<Pool>,
    item: String,
) -> Result<Response, AppError> {
    let mut client = pool.get().await?;
    let tx = client.transaction().await?;
    tx.execute("INSERT INTO orders (item) VALUES ($1)", &[&item]).await?;
    let done = completion.with(format!("ordered {item}").into_response()).await?;
    let statement = tx.prepare_cached(done.statement()).await?;
    tx.execute_raw(&statement, done.parameters()).await?;
    tx.commit().await?;
    Ok(done.into_response())
}
