//! Doubts, the reconciler, the sweep and steps.

mod deploys;
mod doubts;
mod ledger;
mod log;
mod misuse;
mod reconciler;
mod resolutions;
mod snapshots;
mod steps;
mod sweep;
mod values;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tokio::time::sleep;
use tower_once::store::{MemoryStore, Store};
use tower_once::{BoxError, Doubt, OnceBuilder, OnceLayer, Resolution};

use crate::faulty::{Fault, Faulty};
use crate::kit::{Reply, SECOND, Submit, users};

const LEASE: Duration = Duration::from_secs(30);
const GRACE: Duration = Duration::from_secs(30);
const MOMENT: Duration = Duration::from_millis(5);
const DAY: Duration = Duration::from_hours(24);

fn on(store: &(impl Store + Clone)) -> OnceBuilder<Arc<dyn Store>> {
    OnceLayer::builder(Arc::new(store.clone()) as Arc<dyn Store>, users())
}

/// Sends `submit`, which must hang, to an instance that then never reaches the store again. It
/// returns just after the lease has lapsed.
async fn crash(
    store: &MemoryStore,
    submit: Submit,
    app: impl FnOnce(OnceBuilder<Arc<dyn Store>>) -> Router,
) {
    let link = Faulty::over(Arc::new(store.clone()));
    submit.spawn(&app(on(&link)));
    sleep(MOMENT).await;
    link.set(Fault::Down);
    sleep(LEASE).await;
}

async fn listed(once: &OnceLayer) -> Vec<Doubt> {
    once.doubts().try_collect().await.unwrap()
}

fn receipt(text: &'static str) -> Resolution {
    Resolution::Done(http::Response::new(text.into()))
}

fn retry_after(reply: &Reply) -> Option<u64> {
    Some(reply.headers.get("retry-after")?.to_str().unwrap().parse().unwrap())
}

#[derive(Clone, Copy)]
enum Says {
    Done,
    NoEffect,
    CannotTell,
    Panic,
}

/// A reconciler that says what it is told to, after a time.
#[derive(Clone)]
struct Lookup {
    says: Arc<Mutex<(Says, Duration)>>,
    calls: Arc<Mutex<Vec<Doubt>>>,
}

impl Lookup {
    fn saying(says: Says) -> Self {
        Self { says: Arc::new(Mutex::new((says, Duration::ZERO))), calls: Arc::default() }
    }

    fn say(&self, says: Says, after_seconds: u32) {
        *self.says.lock() = (says, after_seconds * SECOND);
    }

    fn calls(&self) -> usize {
        self.calls.lock().len()
    }

    fn on<S>(&self, builder: OnceBuilder<S>) -> OnceBuilder<S> {
        self.named("charges", builder)
    }

    fn named<S>(&self, name: &str, builder: OnceBuilder<S>) -> OnceBuilder<S> {
        let lookup = self.clone();
        builder.reconcile(name, move |doubt| lookup.clone().call(doubt))
    }

    async fn call(self, doubt: Doubt) -> Result<Resolution, BoxError> {
        self.calls.lock().push(doubt);
        let (says, after) = *self.says.lock();
        if !after.is_zero() {
            sleep(after).await;
        }
        match says {
            Says::Done => Ok(receipt("found")),
            Says::NoEffect => Ok(Resolution::NoEffect),
            Says::CannotTell => Err("the bank is down".into()),
            Says::Panic => panic!("as the test asked"),
        }
    }
}
