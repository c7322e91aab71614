//! Clients that retry, double-send, and come back to submits that are long done, and some that
//! never retry.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::Request;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::Handler;
use crate::fleet::{Ports, SERVERS};
use crate::server::GRACE;

const CLIENTS: usize = 64;
/// Shorter than a long pause, so that a retry meets the paused server's claim.
const PATIENCE: Duration = Duration::from_secs(1);
const GIVE_UP: Duration = Duration::from_secs(120);

/// What a client knows of its submit.
pub struct Heard {
    pub submit: i64,
    /// The different successes that it got. With none, it ended in doubt or its client left.
    pub receipts: Vec<i64>,
    /// The oldest release that was running when it was first sent.
    pub release: u64,
    /// It was under way during a deploy, so a release may have found a step that it lacks.
    pub met_a_deploy: bool,
}

/// Where there is a reconciler, these submits are sent once, whatever comes of it.
pub fn never_retries(submit: i64) -> bool {
    submit % 5 == 0
}

enum Answer {
    Success(i64),
    InDoubt,
    /// With the `Retry-After` of an `in-doubt` refusal.
    TryAgain(Option<u64>),
}

pub struct Clients {
    pub requests: AtomicU64,
    pub successes: AtomicU64,
    pub answers: Mutex<BTreeMap<String, u64>>,
    /// The longest `Retry-After` of a doubt that a client went on retrying, in seconds.
    pub longest_pause: AtomicU64,
    http: Client<HttpConnector, String>,
    ports: Ports,
    handler: Handler,
    submits: AtomicI64,
    deploys_begun: AtomicU64,
    deploys_ended: AtomicU64,
    hang_up: Notify,
    stopped: AtomicBool,
}

impl Clients {
    pub fn new(ports: Ports, handler: Handler) -> Self {
        Self {
            requests: 0.into(),
            successes: 0.into(),
            answers: Mutex::default(),
            longest_pause: 0.into(),
            http: Client::builder(TokioExecutor::new()).build_http(),
            ports,
            handler,
            submits: 0.into(),
            deploys_begun: 0.into(),
            deploys_ended: 0.into(),
            hang_up: Notify::new(),
            stopped: false.into(),
        }
    }

    /// Closes the connection of every request under way.
    pub fn hang_up(&self) {
        self.hang_up.notify_waiters();
    }

    pub async fn during_deploy(&self, deploy: impl Future<Output = ()>) {
        self.deploys_begun.fetch_add(1, Relaxed);
        deploy.await;
        self.deploys_ended.fetch_add(1, Relaxed);
    }

    pub fn new_submit(&self) -> Heard {
        let (submit, release) =
            (self.submits.fetch_add(1, Relaxed), self.deploys_ended.load(Relaxed));
        Heard { submit, receipts: vec![], release, met_a_deploy: false }
    }

    /// Lets each client finish its submit, and start no other.
    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    pub async fn run(self: Arc<Self>) -> Vec<Heard> {
        let clients: JoinSet<_> = (0..CLIENTS).map(|_| Arc::clone(&self).client()).collect();
        clients.join_all().await.into_iter().flatten().collect()
    }

    async fn client(self: Arc<Self>) -> Vec<Heard> {
        let (mut history, mut left) = (Vec::new(), Vec::new());
        while !self.stopped.load(Relaxed) {
            let mut heard = self.new_submit();
            if self.handler != Handler::Plain && never_retries(heard.submit) {
                if let Answer::Success(receipt) = self.send(heard.submit).await {
                    heard.receipts.push(receipt);
                }
                left.push(heard);
                continue;
            }
            self.insist(&mut heard).await;
            heard.met_a_deploy = self.deploys_begun.load(Relaxed) > heard.release;
            history.push(heard);
            // A recent record is the one that a failover could lose.
            if rand::random_ratio(1, 3) {
                let recent = rand::random_range(history.len().saturating_sub(8)..history.len());
                self.insist(&mut history[recent]).await;
            }
        }
        history.extend(left);
        history
    }

    /// Sends a submit until it has a final answer.
    pub async fn insist(&self, heard: &mut Heard) {
        let (began, submit) = (Instant::now(), heard.submit);
        let mut pause = Duration::from_millis(5);
        let mut back_offs = Vec::new();
        loop {
            let double = async {
                if rand::random_ratio(1, 4) {
                    self.send(submit).await
                } else {
                    Answer::TryAgain(None)
                }
            };
            let answers: [Answer; 2] = tokio::join!(self.send(submit), double).into();
            for answer in &answers {
                if let Answer::Success(receipt) = answer
                    && !heard.receipts.contains(receipt)
                {
                    heard.receipts.push(*receipt);
                }
            }
            if answers.iter().any(|answer| !matches!(answer, Answer::TryAgain(_))) {
                return;
            }
            if let Answer::TryAgain(Some(seconds)) = answers[0]
                && back_offs.last().is_none_or(|(_, last)| seconds > *last)
            {
                back_offs.push((began.elapsed().as_secs(), seconds));
                self.longest_pause.fetch_max(seconds, Relaxed);
            }
            assert!(
                began.elapsed() < GIVE_UP,
                "submit {submit} stays refused; when in doubt, and for how long: {back_offs:?}; {:?}",
                self.answers
            );
            sleep(pause).await;
            pause = Duration::from_millis(250).min(pause * 2);
        }
    }

    async fn send(&self, submit: i64) -> Answer {
        let port = self.ports[rand::random_range(0..SERVERS)].load(Relaxed);
        if port == 0 {
            return Answer::TryAgain(None);
        }
        self.requests.fetch_add(1, Relaxed);
        let exchanged = tokio::select! {
            exchanged = timeout(PATIENCE, self.exchange(port, submit)) => exchanged.ok().flatten(),
            () = self.hang_up.notified() => None,
        };
        let (name, answer) = exchanged.unwrap_or(("none".to_owned(), Answer::TryAgain(None)));
        *self.answers.lock().entry(name).or_default() += 1;
        answer
    }

    async fn exchange(&self, port: u16, submit: i64) -> Option<(String, Answer)> {
        let request = Request::post(format!("http://127.0.0.1:{port}/"))
            .header("idempotency-key", submit)
            .body(submit.to_string());
        let (head, body) = self.http.request(request.unwrap()).await.ok()?.into_parts();
        let body = body.collect().await.ok()?.to_bytes();
        let retry_after = head.headers.get("retry-after");
        let retry_after = retry_after.map(|seconds| seconds.to_str().unwrap().parse().unwrap());
        let may_settle = retry_after.map(Duration::from_secs).is_some_and(|pause| {
            // With steps, a whole grace says that the submit now waits for the sweep or a deploy.
            self.handler != Handler::Steps || pause < GRACE
        });
        let (name, answer) = match head.headers.get("once-code").map(|code| code.to_str().unwrap())
        {
            Some("in-doubt") if may_settle => ("in-doubt, retried", Answer::TryAgain(retry_after)),
            Some(code @ "in-doubt") => (code, Answer::InDoubt),
            Some(code @ ("in-flight" | "store-unavailable")) => (code, Answer::TryAgain(None)),
            Some(code) => panic!("submit {submit} was refused as {code}"),
            None if head.status.is_success() => {
                self.successes.fetch_add(1, Relaxed);
                let is_replay = head.headers.contains_key("idempotent-replayed");
                let receipt = str::from_utf8(&body).unwrap().parse().unwrap();
                (if is_replay { "replay" } else { "success" }, Answer::Success(receipt))
            }
            None => ("handler failed", Answer::TryAgain(None)),
        };
        Some((name.to_owned(), answer))
    }
}
