//! An instance of either version.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Router;
use futures_util::future::BoxFuture;
use serde_json::{Map, Value};

use super::handler::Handler;
use super::place::Place;
use super::submit::Submit;

/// No test lasts so long.
pub const LONG_LEASE: Duration = Duration::from_hours(1);
/// As long as a transactional run's.
pub const SHORT_LEASE: Duration = Duration::from_secs(2);

/// The fields of each `Doubt`, by its record's id.
pub type Doubts = BTreeMap<String, Map<String, Value>>;

/// How an instance is set up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setup {
    Usual,
    /// With `OnDoubt::Rerun`. That rules out steps and a reconciler, so those routes are plain.
    Rerun,
    /// The same, and the encrypted routes have not been given their key.
    RerunWithoutKey,
}

/// The application, as built on one version of the crate.
#[derive(Clone, Copy)]
pub struct Version {
    /// Creates the table, and gives its schema.
    pub migrate: fn(Place) -> BoxFuture<'static, Option<String>>,
    /// Connects, and gives the routes, whose runs hold this lease.
    pub start: fn(Place, Handler, Setup, Duration) -> BoxFuture<'static, Router>,
    /// Lists the doubts, as an operator who has the encryption key.
    pub doubts: fn(Place) -> BoxFuture<'static, Doubts>,
}

#[derive(Clone)]
pub struct Instance {
    version: Version,
    pub place: Place,
    pub handler: Handler,
    pub app: Router,
}

impl Version {
    /// An instance with a handler of its own, so that its effects are counted apart.
    pub async fn instance(self, place: &Place, setup: Setup) -> Instance {
        let handler = Handler::default();
        let app = (self.start)(place.clone(), handler.clone(), setup, LONG_LEASE).await;
        Instance { version: self, place: place.clone(), handler, app }
    }
}

impl Instance {
    /// Starts a copy of this instance on a runtime of its own, and ends that once the submit's
    /// handler holds.
    pub async fn crash_during(&self, submit: Submit, lease: Duration) {
        let Self { version, place, handler, .. } = self.clone();
        let until_the_run_holds = async move {
            let app = (version.start)(place, handler.clone(), Setup::Usual, lease).await;
            let user = submit.user.clone();
            tokio::spawn(async move { submit.send_until_answered(&app).await });
            handler.holds(&user).await;
        };
        let crash = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(until_the_run_holds);
        };
        tokio::task::spawn_blocking(crash).await.unwrap();
    }
}
