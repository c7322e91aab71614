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
        let Some(order) = steps.get::<Order>("reserve")? else {
            // Nothing was charged. On Redis the open step may have left its row.
            self.rows.delete_order(steps.downstream_id("reserve")).await?;
            return Ok(Resolution::NoEffect);
        };

        // This can crash too, so once it has set out on one way, it keeps to that.
        let begun = [steps.finished(), Vec::from_iter(steps.open())].concat();
        let has_begun = |names: [&str; 2]| begun.iter().any(|name| names.contains(&name.as_str()));
        let age = doubt.started_at().and_then(|at| at.elapsed().ok()).unwrap_or_default();
        let is_late = age >= self.finish_within && !has_begun(["book", "release"]);
        let payment = if is_late || has_begun(["refund", "cancel"]) {
            self.undo(&steps, order).await?
        } else if self.is_on_redis {
            on_redis::finish(&steps, &self.rows, &self.provider, order).await?
        } else {
            handler::finish(&steps, &self.provider, order).await?
        };
        Ok(Resolution::Done(payment.response()))
    }

    async fn undo(&self, steps: &Steps, order: Order) -> Result<Payment, StepError> {
        let bank = &self.provider;
        // Finds a charge that was made, and makes none.
        let step = steps.step("charge").check(|id| bank.find_charge(id));
        if let Charge::Paid(charge) = step.run(async |_| Ok(Charge::NotMade)).await? {
            let step = steps.step("refund").check(|id| bank.find_refund(id));
            step.run(|id| bank.refund(id, &charge)).await?;
        }
        steps.step("cancel").repeatable().run(|_| self.rows.release(&order)).await?;
        Ok(Payment::Cancelled(order))
    }
}
