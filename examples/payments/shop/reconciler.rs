//! Finishes the payments of clients that left, or refunds those that it finds too late.

use std::time::Duration;

use tower_once::{BoxError, Doubt, Resolution, StepError, Steps};

use super::rows::Rows;
use super::{handler, on_redis};
use crate::api::{Charge, Order, Payment};
use crate::provider::Provider;

#[derive(Clone)]
pub struct Reconciler {
    pub rows: Rows,
    pub provider: Provider,
    pub is_on_redis: bool,
    pub finish_within: Duration,
}

impl Reconciler {
    pub async fn reconcile(self, doubt: Doubt) -> Result<Resolution, BoxError> {
        if doubt.path() != Some("/payments") {
            return Err("not a payment".into());
        }
        let steps = doubt.steps();
        // The row is written before any charge, so with no row nothing has happened.
        let Some(order) = self.order(&steps).await? else { return Ok(Resolution::NoEffect) };

        let age = doubt.started_at().and_then(|at| at.elapsed().ok()).unwrap_or_default();
        let payment = if self.must_undo(&steps, &order, age).await? {
            self.undo(&steps, order).await?
        } else if self.is_on_redis {
            on_redis::finish(&steps, &self.rows, &self.provider, order).await?
        } else {
            handler::finish(&steps, &self.provider, order).await?
        };
        Ok(Resolution::Done(payment.response()))
    }

    /// A step that is not recorded may still have run, since Redis can go back to a snapshot.
    async fn order(&self, steps: &Steps) -> Result<Option<Order>, BoxError> {
        if let Some(order) = steps.get("reserve")? {
            return Ok(Some(order));
        }
        let Some(order) = self.rows.find_order(steps.downstream_id("reserve")).await? else {
            return Ok(None);
        };
        // Records the row that was found as the step's value.
        let step = steps.step("reserve").repeatable();
        Ok(Some(step.run(async |_| Ok::<_, BoxError>(order)).await?))
    }

    /// A reconciler can crash too, so a payment that has begun to end one way must end that way.
    /// The steps say which way that is, and the rows say so if Redis has forgotten the steps.
    async fn must_undo(&self, steps: &Steps, order: &Order, age: Duration) -> sqlx::Result<bool> {
        let begun = [steps.finished(), Vec::from_iter(steps.open())].concat();
        let has_begun = |name| begun.iter().any(|step| step == name);
        if has_begun("book") || has_begun("release") {
            return Ok(false);
        }
        if has_begun("cancel") || self.rows.is_released(order).await? {
            return Ok(true);
        }
        let is_booked = self.rows.find_booking(steps.downstream_id("book")).await?.is_some();
        Ok(!is_booked && age >= self.finish_within)
    }

    async fn undo(&self, steps: &Steps, order: Order) -> Result<Payment, StepError> {
        let bank = &self.provider;
        // Finds a charge that was made, and makes none.
        let step = steps.step("charge").check(|id| bank.find_charge(id));
        let charge = step.run(async |_| Ok(Charge::NotMade)).await?;
        // The row changes before the refund, so that a refunded order can never be booked.
        steps.step("cancel").repeatable().run(|_| self.rows.release(&order)).await?;
        if let Charge::Paid(charge) = charge {
            let step = steps.step("refund").check(|id| bank.find_refund(id));
            step.run(|id| bank.refund(id, &charge)).await?;
        }
        Ok(Payment::Cancelled(order))
    }
}
