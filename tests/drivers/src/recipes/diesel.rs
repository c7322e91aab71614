use axum::{extract::State, response::IntoResponse, response::Response};
use diesel::r2d2::{ConnectionManager, Pool};
use diesel::{connection::SimpleConnection, prelude::*};
use tokio::{runtime::Handle, task::spawn_blocking};
use tower_once::Completion;

use crate::{AppError, schema::orders};

pub async fn order(
    completion: Completion,
    State(pool): State<Pool<ConnectionManager<PgConnection>>>,
    item: String,
) -> Result<Response, AppError> {
    spawn_blocking(move || {
        pool.get()?.transaction(|tx| {
            diesel::insert_into(orders::table).values(orders::item.eq(&item)).execute(tx)?;
            let response = format!("ordered {item}").into_response();
            let done = Handle::current().block_on(completion.with(response))?;
            tx.batch_execute(done.sql())?;
            Ok(done.into_response())
        })
    })
    .await?
}
