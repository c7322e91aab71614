//! The same payment with its records on Redis. A row cannot commit with its step there, so it
//! takes the step's id, and a `check` looks for it.

use axum::extract::State;
use axum::{Extension, Json};
use tower_once::{StepError, Steps};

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
    let step = steps.step("charge").check(|id| bank.find_charge(id));
    let Charge::Paid(charge) = step.run(|id| bank.charge(id, &order)).await? else {
        steps.step("release").repeatable().run(|_| rows.release(&order)).await?;
        return Ok(Payment::Declined(order));
    };
    let step = steps.step("book").check(|id| rows.find_booking(id));
    step.run(|id| rows.book(id, &order, &charge)).await?;
    steps.step("receipt").repeatable().run(|id| bank.send_receipt(id, &order)).await?;
    Ok(Payment::Paid(order))
}
