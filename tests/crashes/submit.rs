//! One submit: its handler, its effects, and the instances that run it.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::routing::post;
use axum::{Router, http::Request};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use testbed::eventually;
use tower::ServiceExt;
use tower_once::store::{Store, Write, Written};
use tower_once::{BoxError, OnceBuilder, OnceLayer, RecordId, Scope, StepError, Steps};

use crate::fuse::Fuse;
use crate::hooked::Hooked;

pub const NAMES: [&str; 4] = ["a", "b", "c", "d"];
pub const PATIENCE: Duration = Duration::from_mins(2);
pub const LEASE: Duration = Duration::from_mins(9);
pub const GRACE: Duration = Duration::from_mins(20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Plain,
    Checked,
    Repeatable,
    Transaction,
}

/// A table for the effects of transaction steps.
pub trait Rows: Send + Sync {
    fn step<'a>(
        &'a self,
        steps: &'a Steps,
        key: &'a str,
        name: &'static str,
        fuse: &'a Fuse,
    ) -> BoxFuture<'a, Result<String, StepError>>;

    /// The names and values of a key's rows.
    fn of<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Vec<(String, String)>>;
}

struct Effect {
    name: &'static str,
    id: String,
    value: String,
}

pub struct Submit {
    pub kinds: [Kind; 4],
    pub key: String,
    store: Arc<dyn Store>,
    rows: Option<Arc<dyn Rows>>,
    ledger: Mutex<Vec<Effect>>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// The layer's code, if it is a refusal.
    pub code: String,
    pub may_retry: bool,
    pub body: String,
}

/// No two are alike, so an answer shows which effects it was made from.
pub fn random_text() -> String {
    format!("{:016x}", rand::random::<u64>())
}

impl Submit {
    pub fn new(kinds: [Kind; 4], store: Arc<dyn Store>, rows: Option<Arc<dyn Rows>>) -> Arc<Self> {
        Arc::new(Self { kinds, key: random_text(), store, rows, ledger: Mutex::default() })
    }

    async fn handle(&self, steps: Steps, fuse: &Fuse) -> Result<String, StepError> {
        let mut answer = String::new();
        for (index, (name, kind)) in NAMES.into_iter().zip(self.kinds).enumerate() {
            fuse.enter(index);
            let effect = |id| async move {
                fuse.pass("before an effect");
                let value = self.take_effect(name, kind, id);
                fuse.pass("after an effect");
                Ok::<_, BoxError>(value)
            };
            let find = |id: String| async move { Ok(self.find(&id)) };
            answer += &match kind {
                Kind::Plain => steps.step(name).run(effect).await?,
                Kind::Checked => steps.step(name).check(find).run(effect).await?,
                Kind::Repeatable => steps.step(name).repeatable().run(effect).await?,
                Kind::Transaction => {
                    self.rows.as_ref().unwrap().step(&steps, &self.key, name, fuse).await?
                }
            };
        }
        Ok(answer)
    }

    /// Only the service of a repeatable step knows an id again.
    fn take_effect(&self, name: &'static str, kind: Kind, id: String) -> String {
        self.find(&id).filter(|_| kind == Kind::Repeatable).unwrap_or_else(|| {
            let value = random_text();
            self.ledger.lock().push(Effect { name, id, value: value.clone() });
            value
        })
    }

    fn find(&self, id: &str) -> Option<String> {
        self.ledger.lock().iter().find(|effect| effect.id == id).map(|effect| effect.value.clone())
    }

    /// The names of the steps that took effect, once for each time, and their values.
    pub async fn effects(&self) -> (String, String) {
        let mut effects = match &self.rows {
            Some(rows) => rows.of(&self.key).await,
            None => Vec::new(),
        };
        let ledger = self.ledger.lock();
        effects.extend(ledger.iter().map(|effect| (effect.name.to_owned(), effect.value.clone())));
        effects.sort();
        effects.into_iter().unzip()
    }

    pub fn builder(&self, fuse: &Arc<Fuse>) -> OnceBuilder<Hooked> {
        self.builder_on(Arc::clone(&self.store), fuse)
    }

    pub fn builder_on(&self, store: Arc<dyn Store>, fuse: &Arc<Fuse>) -> OnceBuilder<Hooked> {
        let builder = OnceLayer::builder(Hooked::new(store, Arc::clone(fuse)), Scope::shared());
        builder.resumable().lease(LEASE).grace(GRACE).store_timeout(PATIENCE)
    }

    pub fn send_to(
        self: &Arc<Self>,
        builder: OnceBuilder<Hooked>,
        fuse: &Arc<Fuse>,
    ) -> BoxFuture<'static, Reply> {
        let (submit, fuse) = (Arc::clone(self), Arc::clone(fuse));
        let handler = move |steps: Steps| async move { submit.handle(steps, &fuse).await };
        let app = Router::new().route("/", post(handler)).layer(builder.build().unwrap());
        let request = Request::post("/").header("idempotency-key", &self.key).body(Body::empty());
        Box::pin(async move {
            let (head, body) = app.oneshot(request.unwrap()).await.unwrap().into_parts();
            let code = head.headers.get("once-code").map_or("", |code| code.to_str().unwrap());
            let (status, code) = (head.status.as_u16(), code.to_owned());
            let may_retry = head.headers.contains_key("retry-after");
            let body = String::from_utf8(to_bytes(body, 1 << 16).await.unwrap().into()).unwrap();
            Reply { status, code, may_retry, body }
        })
    }

    /// Sends it to a new instance that stays alive.
    pub async fn send(self: &Arc<Self>) -> Reply {
        let fuse = Arc::default();
        self.send_to(self.builder(&fuse), &fuse).await
    }

    /// Retries for as long as the layer says that this can help, and lets time pass before each.
    pub async fn retry(self: &Arc<Self>, record: RecordId) -> Reply {
        eventually("the answer is final", || async {
            self.let_pass(record, GRACE).await;
            Some(self.send().await).filter(|reply| !reply.may_retry)
        })
        .await
    }

    /// A record knows the time only by what it has left to live.
    pub async fn let_pass(&self, record: RecordId, time: Duration) {
        eventually("no transaction holds the record", || async {
            let Some(entry) = self.store.read(record).await.unwrap() else { return Some(()) };
            let left = entry.ttl - time - Duration::from_secs(1);
            let write = Write::new(record, entry.value.clone(), left);
            (self.store.swap(entry.value, write).await.ok()? == Written::Applied).then_some(())
        })
        .await;
    }

    /// Each effect has happened once, and `reply` and a later replay are made of those.
    pub async fn assert_finished(self: &Arc<Self>, reply: Reply, case: &str) {
        let replay = self.send().await;
        let (names, values) = self.effects().await;
        assert_eq!(names, "abcd", "{case}: {reply:?}");
        for reply in [reply, replay] {
            assert_eq!((reply.status, &reply.body), (200, &values), "{case}");
        }
    }
}
