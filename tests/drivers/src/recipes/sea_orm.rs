use axum::{extract::State, response::IntoResponse, response::Response};
use sea_orm::{ConnectionTrait, DatabaseConnection, Statement, TransactionTrait};
use tower_once::Completion;

use crate::AppError;

pub async fn order(
    completion: Completion,
    State(db): State<DatabaseConnection>,
    item: String,
) -> Result<Response, AppError> {
    let tx = db.begin().await?;
    let (backend, insert) = (db.get_database_backend(), "INSERT INTO orders (item) VALUES ($1)");
    tx.execute(Statement::from_sql_and_values(backend, insert, [(&item).into()])).await?;
    let done = completion.with(format!("ordered {item}").into_response()).await?;
    tx.execute_unprepared(done.sql()).await?;
    tx.commit().await?;
    Ok(done.into_response())
}
