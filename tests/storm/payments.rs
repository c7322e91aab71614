//! A payment in four steps, its later releases, and the reconciler that finishes or undoes it.

use std::sync::Arc;

use axum::routing::{MethodRouter, post};
use http::{Response, StatusCode};
use sqlx::{MySql, Postgres};
use tower_once::{BoxError, Doubt, Resolution, StepError, Steps, Tx};

use crate::backend::Store;
use crate::ledger::{Effect, Kind, insert};
use crate::provider::Provider;

/// The first release with a fifth step.
pub const ADDS_A_STEP: u64 = 1;
/// The first release in which the charge's step has another name, and so another id.
pub const RENAMES_A_STEP: u64 = 2;
pub const OLD_NAME: &str = "charge";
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
        self.write(steps, "reserve", submit, Kind::Reserve).await?;
        let charge = self.call(steps, self.charge_step(), submit, Kind::Charge).await?;
        self.write(steps, "book", submit, Kind::Book).await?;
        let send = |id| self.provider.book(id, submit, Kind::Receipt);
        steps.step("receipt").repeatable().run(send).await?;
        if self.release >= ADDS_A_STEP {
            self.call(steps, "reward", submit, Kind::Reward).await?;
        }
        Ok(charge)
    }

    async fn undo(&self, steps: &Steps, submit: i64) -> Result<(), StepError> {
        self.write(steps, "reserve", submit, Kind::Reserve).await?;
        if has_begun(steps, self.charge_step()) {
            self.call(steps, self.charge_step(), submit, Kind::Charge).await?;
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
            Some(open) if open == "reserve" || undoes && open == self.charge_step() => {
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

    fn charge_step(&self) -> &'static str {
        if self.release >= RENAMES_A_STEP { "capture" } else { OLD_NAME }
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
                    let receipt = insert!($database, tx, Effect::new(submit, kind)).await?;
                    if rand::random_ratio(1, 50) {
                        return Err(BoxError::from("the step failed after its insert"));
                    }
                    Ok(receipt)
                })
            };
        }
        match self.store {
            Store::Redis => self.call(steps, name, submit, kind).await,
            Store::MariaDb => transaction!(MySql).await,
            Store::Postgres => transaction!(Postgres).await,
        }
    }
}

type StepResult = Result<i64, StepError>;

pub fn has_begun(steps: &Steps, name: &str) -> bool {
    steps.finished().into_iter().chain(steps.open()).any(|step| step == name)
}
