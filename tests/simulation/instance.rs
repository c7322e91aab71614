//! The real layers around the handler, as one process has them.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_once::{
    Attempt, BoxError, Identity, LockLayer, OnDoubt, OnceLayer, RecordId, Rejection, Scope,
};

use crate::handler::Ledger;
use crate::store::Link;
use crate::world::{COOLDOWN, LEASE, MAX_RUN, Mode, Process, STORE_TIMEOUT};

/// What a client hears.
#[derive(Debug, PartialEq)]
pub enum Answer {
    Success {
        receipt: Bytes,
        replayed: bool,
    },
    Refused(&'static str),
    /// With no `Retry-After`.
    InDoubt(RecordId),
    /// The handler's own error, or a broken connection.
    Error,
}

#[derive(Clone)]
pub struct Instance {
    pub process: Arc<Process>,
    pub once: OnceLayer,
    lock: LockLayer,
    ledger: Arc<Ledger>,
}

impl Instance {
    pub fn start(ledger: &Arc<Ledger>, number: usize, fault_rate: Option<u64>) -> Self {
        let (world, process) = (&ledger.world, Process::new(number));
        let link = Arc::new(Link {
            world: Arc::clone(world),
            records: Arc::clone(&ledger.records),
            process: Arc::clone(&process),
            fault_rate,
        });
        let wait = || if world.chance(50) { world.millis(1..500) } else { Duration::ZERO };
        let once = OnceLayer::builder(Arc::clone(&link), Scope::shared())
            .identity(match world.mode {
                Mode::Content => Identity::Content,
                Mode::Token => Identity::Token,
                _ => Identity::Key,
            })
            .on_doubt(if world.mode == Mode::Rerun { OnDoubt::Rerun } else { OnDoubt::Refuse })
            .grace(LEASE / 2)
            .window(Duration::from_hours(1))
            .wait(wait())
            .lease(LEASE)
            .max_run(MAX_RUN)
            .store_timeout(STORE_TIMEOUT);
        let lock = LockLayer::builder(link, Scope::shared())
            .cooldown(COOLDOWN)
            .wait(wait())
            .lease(LEASE)
            .max_run(MAX_RUN)
            .store_timeout(STORE_TIMEOUT);
        let (once, lock) = (once.build().unwrap(), lock.build().unwrap());
        Self { process, once, lock, ledger: Arc::clone(ledger) }
    }

    pub async fn send(&self, submit: usize, key: &str) -> Answer {
        let request = Request::post("/").header("idempotency-key", key);
        let request = request.body(Body::from(submit.to_string())).unwrap();
        let (once, lock) = (&self.once, &self.lock);
        let answer = match self.ledger.world.mode {
            Mode::Lock => hear(lock.layer(self.handler(submit)).oneshot(request)).boxed(),
            Mode::LockInsideKey => {
                hear(once.layer(lock.layer(self.handler(submit))).oneshot(request)).boxed()
            }
            _ => hear(once.layer(self.handler(submit)).oneshot(request)).boxed(),
        };
        let answer = self.process.run(AssertUnwindSafe(answer).catch_unwind()).await;
        answer.unwrap_or_else(|panic| {
            self.ledger.world.require(panic.is::<()>(), "only the handler panics", submit);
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
        let (ledger, process) = (Arc::clone(&self.ledger), Arc::clone(&self.process));
        service_fn(move |request: Request<B>| {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            Arc::clone(&ledger).handle(submit, Arc::clone(&process), attempt).boxed()
        })
    }
}

pub async fn hear<B: http_body::Body<Data = Bytes>>(
    response: impl Future<Output = Result<Response<B>, BoxError>>,
) -> Answer {
    let Ok((head, body)) = response.await.map(Response::into_parts) else {
        return Answer::Error;
    };
    if let Some(rejection) = head.extensions.get::<Rejection>() {
        let lasting = rejection.record_id().filter(|_| !head.headers.contains_key("retry-after"));
        return lasting.map_or(Answer::Refused(rejection.code()), Answer::InDoubt);
    }
    match body.collect().await {
        Ok(body) if head.status.is_success() => Answer::Success {
            receipt: body.to_bytes(),
            replayed: head.headers.contains_key("idempotent-replayed"),
        },
        _ => Answer::Error,
    }
}
