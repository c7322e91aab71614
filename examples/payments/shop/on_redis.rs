//! The same payment with its records on Redis. A row cannot commit with its step there, so it
//! takes the step's id, and a `check` looks for it.

use axum::extract::State;
use axum::{Extension, Json};
use tower_once::{BoxError, StepError, Steps};

use super::rows::Rows;
use crate::api::{Ask, Charge, Order, Payment};
use crate::auth::User;
use crate::provider::Provider;

pub async fn pay(
    steps: Steps,
    State((rows, provider)): State<(Rows, Provider)>,
    Extension(user): Extension<User>,
    Json(ask): Json<Ask>,
) -> Result<Payment, StepError> {
    let step = steps.step("reserve").check(|id| rows.find_order(id));
    let order = step.run(|id| rows.reserve(id, user, &ask)).await?;
    finish(&steps, &rows, &provider, order).await
}

pub async fn finish(
    steps: &Steps,
    rows: &Rows,
    bank: &Provider,
    order: Order,
) -> Result<Payment, StepError> {
    let step = steps.step("charge").check(|id| find_or_stop(rows, &order, bank.find_charge(id)));
    let Charge::Paid(charge) = step.run(|id| bank.charge(id, &order)).await? else {
        steps.step("release").repeatable().run(|_| rows.release(&order)).await?;
        return Ok(Payment::Declined(order));
    };
    let step = steps.step("book").check(|id| find_or_stop(rows, &order, rows.find_booking(id)));
    step.run(async |id| Ok(rows.book(id, &order, &charge).await?)).await?;
    steps.step("receipt").repeatable().run(|id| bank.send_receipt(id, &order)).await?;
    Ok(Payment::Paid(order))
}

/// Redis can forget that the reconciler cancelled an order, but the row does not. The error keeps
/// a retry from charging or booking that order, and leaves it to the reconciler.
async fn find_or_stop<T>(
    rows: &Rows,
    order: &Order,
    lookup: impl Future<Output = Result<Option<T>, impl Into<BoxError>>>,
) -> Result<Option<T>, BoxError> {
    let found = lookup.await.map_err(Into::into)?;
    if found.is_none() && rows.is_released(order).await? {
        return Err("the order was cancelled".into());
    }
    Ok(found)
}
