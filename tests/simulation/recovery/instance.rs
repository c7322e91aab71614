//! The real layers with a reconciler, as one process has them.

use std::future::ready;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::FutureExt;
use http::{Request, Response};
use parking_lot::Mutex;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_once::{
    Attempt, BoxError, Doubt, Identity, LockLayer, OnceLayer, RecordId, Resolution, Scope,
};

use super::SUBMITS;
use super::program::{Program, handle, reconcile};
use super::provider::{GRACE_MS, Line, Provider};
use crate::instance::{Answer, hear};
use crate::store::{Link, Records};
use crate::world::{COOLDOWN, LEASE, MAX_RUN, Mode, Process, STORE_TIMEOUT};

/// What all instances share.
pub struct Site {
    pub provider: Arc<Provider>,
    pub records: Arc<Mutex<Records>>,
    /// Of each submit whose handler has run.
    pub ids: Mutex<[Option<RecordId>; SUBMITS]>,
}

#[derive(Clone)]
pub struct Instance {
    pub process: Arc<Process>,
    pub once: OnceLayer,
    /// Another route's layer in the same namespace, which would find no trace of a charge.
    pub refunds: OnceLayer,
    lock: LockLayer,
    program: Program,
    site: Arc<Site>,
}

impl Instance {
    pub fn start(
        site: &Arc<Site>,
        number: usize,
        fault_rate: Option<u64>,
        program: Program,
    ) -> Self {
        let (world, process) = (&site.provider.world, Process::new(number));
        let link = || Link {
            world: Arc::clone(world),
            records: Arc::clone(&site.records),
            process: Arc::clone(&process),
            fault_rate,
        };
        let wait = || if world.chance(30) { world.millis(1..500) } else { Duration::ZERO };
        let builder = || {
            OnceLayer::builder(link(), Scope::shared())
                .identity(if world.mode == Mode::Token { Identity::Token } else { Identity::Key })
                .wait(wait())
                .lease(LEASE)
                .max_run(MAX_RUN)
                .store_timeout(STORE_TIMEOUT)
                .grace(Duration::from_millis(GRACE_MS))
        };

        let (provider, caller) = (Arc::clone(&site.provider), Arc::clone(&process));
        let charges = move |doubt: Doubt| {
            let submit = doubt.path().and_then(|path| path[1..].parse().ok());
            let (provider, process) = (Arc::clone(&provider), Arc::clone(&caller));
            provider.world.require(submit.is_some(), "a doubt names its request", 0);
            reconcile(program, Line { provider, process, submit: submit.unwrap_or(0) }, doubt)
        };
        let once = match program {
            Program::Plain(_) => builder().reconcile("charges", charges),
            Program::Steps(_) => builder().reconcile("charges", charges).resumable(),
        };
        let refunds = builder().reconcile("refunds", |_| ready(Ok(Resolution::NoEffect)));
        let lock = LockLayer::builder(link(), Scope::shared())
            .cooldown(COOLDOWN)
            .wait(wait())
            .lease(LEASE)
            .max_run(MAX_RUN)
            .store_timeout(STORE_TIMEOUT);
        let (once, refunds) = (once.build().unwrap(), refunds.build().unwrap());
        let (lock, site) = (lock.build().unwrap(), Arc::clone(site));
        Self { process, once, refunds, lock, program, site }
    }

    pub async fn send(&self, submit: usize, key: &str) -> Answer {
        let request = Request::post(format!("/{submit}")).header("idempotency-key", key);
        let request = request.body(Body::empty()).unwrap();
        let (once, world) = (&self.once, &self.site.provider.world);
        let answer = if world.mode.has_lock() {
            hear(once.layer(self.lock.layer(self.handler(submit))).oneshot(request)).boxed()
        } else {
            hear(once.layer(self.handler(submit)).oneshot(request)).boxed()
        };
        let answer = self.process.run(AssertUnwindSafe(answer).catch_unwind()).await;
        answer.unwrap_or_else(|panic| {
            world.require(panic.is::<()>(), "only the handler panics", submit);
            Answer::Error
        })
    }

    fn handler<B>(
        &self,
        submit: usize,
    ) -> impl Service<Request<B>, Response = Response<Body>, Error = BoxError, Future: Send>
    + Clone
    + Send
    + use<B> {
        let (site, program) = (Arc::clone(&self.site), self.program);
        let process = Arc::clone(&self.process);
        let line = Line { provider: Arc::clone(&site.provider), process, submit };
        service_fn(move |request: Request<B>| {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            site.ids.lock()[submit] = Some(attempt.record_id());
            let what = if attempt.earlier_run_in_doubt() { "resumed" } else { "run" };
            site.provider.world.note(what, submit);
            handle(program, line.clone(), attempt).boxed()
        })
    }
}
