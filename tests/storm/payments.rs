//! A payment in four steps, its later releases, and the reconciler that finishes or undoes it.

use std::sync::Arc;

use axum::routing::{MethodRouter, post};
use http::{Response, StatusCode};
use sqlx::{MySql, Postgres};
use tower_once::{BoxError, Doubt, Resolution, StepError, Steps, Tx};

use crate::backend::Store;
use crate::ledger::{Effect, Kind, insert};
use crate::provider::Provider;
use crate::transactions::sometimes_fail;

/// The first release that screens the customer, in a new step before the charge.
pub const ADDS_A_STEP: u64 = 1;
/// The first release that sends no receipt.
pub const REMOVES_A_STEP: u64 = 2;
/// The release in which the charge's step has another name by mistake, and so another id.
pub const RENAMES_A_STEP: u64 = 3;
/// It keeps the mistaken name only for the submits that have recorded it.
pub const TAKES_THE_NAME_BACK: u64 = 4;
const RIGHT_NAME: &str = "charge";
const WRONG_NAME: &str = "capture";

/// For each release after the first, what it must have met for its deploy to prove anything.
pub const DEPLOY_EVENTS: [&str; 4] = [
    "the added step met a charged submit",
    "the retired step was open",
    "the renamed step met its old name",
    "the restored step met its mistaken name",
];
pub const FINISHED: &str = "reconciler finished";
pub const UNDONE: &str = "reconciler undid";

pub struct Payments {
    pub provider: Provider,
    pub store: Store,
    pub release: u64,
}

/// Half of those whose clients never retry.
pub fn is_undone_if_left(submit: i64) -> bool {
    submit % 10 == 0
}

impl Payments {
    pub fn handler(self: Arc<Self>) -> MethodRouter {
        post(|steps: Steps, submit: String| async move {
            self.pay(&steps, submit.parse().unwrap()).await.map(|charge| charge.to_string())
        })
    }

    async fn pay(&self, steps: &Steps, submit: i64) -> Result<i64, StepError> {
        self.count_deploy_event(steps).await;
        self.write(steps, "reserve", submit, Kind::Reserve).await?;
        if self.release >= ADDS_A_STEP {
            self.screen(steps, submit).await?;
        }
        let charge = self.call(steps, self.charge_step(steps), submit, Kind::Charge).await?;
        self.write(steps, "book", submit, Kind::Book).await?;
        if self.release >= REMOVES_A_STEP {
            steps.retire("receipt");
        } else {
            let send = |id| self.provider.book(id, submit, Kind::Receipt);
            steps.step("receipt").repeatable().run(send).await?;
        }
        Ok(charge)
    }

    async fn undo(&self, steps: &Steps, submit: i64) -> Result<(), StepError> {
        self.write(steps, "reserve", submit, Kind::Reserve).await?;
        if self.release >= ADDS_A_STEP && has_begun(steps, "screen") {
            self.screen(steps, submit).await?;
        }
        let charge_step = self.charge_step(steps);
        if has_begun(steps, charge_step) {
            self.call(steps, charge_step, submit, Kind::Charge).await?;
            self.call(steps, "refund", submit, Kind::Refund).await?;
        }
        self.write(steps, "release", submit, Kind::Release).await.map(drop)
    }

    pub async fn reconcile(self: Arc<Self>, doubt: Doubt) -> Result<Resolution, BoxError> {
        let (Some("/"), Some(key)) = (doubt.path(), doubt.key()) else {
            return Err("not a payment".into());
        };
        let (steps, submit) = (doubt.steps(), key.parse()?);
        let undoes = is_undone_if_left(submit) && !has_begun(&steps, "book");
        // Nothing is reserved for a client that has left, nor charged only to be refunded.
        let is_for_nothing = match steps.open() {
            Some(open) if open == "reserve" || undoes && open == self.charge_step(&steps) => {
                self.provider.find(steps.downstream_id(&open)).await?.is_none()
            }
            Some(_) => false,
            None => steps.finished().is_empty(),
        };
        if is_for_nothing {
            self.provider.count("reconciler found nothing").await;
            return Ok(Resolution::NoEffect);
        }
        let (event, status, body) = if undoes {
            self.undo(&steps, submit).await?;
            (UNDONE, StatusCode::GONE, String::new())
        } else {
            (FINISHED, StatusCode::OK, self.pay(&steps, submit).await?.to_string())
        };
        self.provider.count(event).await;
        Ok(Resolution::Done(Response::builder().status(status).body(body.into())?))
    }

    fn charge_step(&self, steps: &Steps) -> &'static str {
        match self.release {
            RENAMES_A_STEP => WRONG_NAME,
            TAKES_THE_NAME_BACK if has_begun(steps, WRONG_NAME) => WRONG_NAME,
            _ => RIGHT_NAME,
        }
    }

    async fn count_deploy_event(&self, steps: &Steps) {
        let has_happened = match self.release {
            ADDS_A_STEP => has_begun(steps, RIGHT_NAME) && !has_begun(steps, "screen"),
            REMOVES_A_STEP => steps.open().is_some_and(|open| open == "receipt"),
            RENAMES_A_STEP => has_begun(steps, RIGHT_NAME),
            TAKES_THE_NAME_BACK => has_begun(steps, WRONG_NAME),
            _ => false,
        };
        if has_happened {
            self.provider.count(DEPLOY_EVENTS[self.release as usize - 1]).await;
        }
    }

    async fn screen(&self, steps: &Steps, submit: i64) -> StepResult {
        let step = steps.step("screen").added().check(|id| self.provider.find(id));
        step.run(|id| self.provider.book(id, submit, Kind::Screen)).await
    }

    /// A step at the provider.
    async fn call(&self, steps: &Steps, name: &str, submit: i64, kind: Kind) -> StepResult {
        let step = steps.step(name).check(|id| self.provider.find(id));
        step.run(|id| self.provider.book(id, submit, kind)).await
    }

    /// A step that writes a row. Beside Redis there is no database, so the provider takes it.
    async fn write(&self, steps: &Steps, name: &str, submit: i64, kind: Kind) -> StepResult {
        macro_rules! transaction {
            ($database:ident) => {
                steps.step(name).transaction(|tx: Tx<$database>| async move {
                    let effect = Effect::new(submit, kind);
                    insert!($database, &mut *tx.lock().await?, effect).await?;
                    sometimes_fail().map(|()| effect.receipt)
                })
            };
        }
        match self.store {
            Store::Redis | Store::Forgetful(_) => self.call(steps, name, submit, kind).await,
            Store::MariaDb => transaction!(MySql).await,
            Store::Postgres => transaction!(Postgres).await,
        }
    }
}

type StepResult = Result<i64, StepError>;

fn has_begun(steps: &Steps, name: &str) -> bool {
    steps.finished().into_iter().chain(steps.open()).any(|step| step == name)
}
