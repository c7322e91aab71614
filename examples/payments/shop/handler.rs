//! The payment. Every effect is inside a step, so a retry carries on where a crash left off.

use axum::extract::State;
use axum::{Extension, Json};
use tower_once::{StepError, Steps};

use super::rows;
use crate::api::{Ask, Charge, Order, Payment};
use crate::auth::User;
use crate::provider::Provider;

pub async fn pay(
    steps: Steps,
    State(provider): State<Provider>,
    Extension(user): Extension<User>,
    Json(ask): Json<Ask>,
) -> Result<Payment, StepError> {
    // The row commits together with the step, or not at all.
    let order = steps.step("reserve").transaction(|tx| rows::reserve(tx, user, &ask)).await?;
    finish(&steps, &provider, order).await
}

/// The reconciler calls this too, for a client that has left.
pub async fn finish(steps: &Steps, bank: &Provider, order: Order) -> Result<Payment, StepError> {
    // If a run is interrupted here, the next one asks the provider before it charges.
    let step = steps.step("charge").check(|id| bank.find_charge(id));
    let Charge::Paid(charge) = step.run(|id| bank.charge(id, &order)).await? else {
        steps.step("release").transaction(|tx| rows::release(tx, &order)).await?;
        return Ok(Payment::Declined(order));
    };
    steps.step("book").transaction(|tx| rows::book(tx, &order, &charge)).await?;
    // The provider sends one receipt for one id, so asking again is harmless.
    steps.step("receipt").repeatable().run(|id| bank.send_receipt(id, &order)).await?;
    Ok(Payment::Paid(order))
}
