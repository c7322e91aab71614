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

use crate::Storm;
use crate::fleet::{Ports, SERVERS};
use crate::ledger::Kind;
use crate::payments::RENAMES_A_STEP;
use crate::provider::Provider;
use crate::server::ENCRYPTED_PATH;

/// On a busy machine, a debug build cannot answer 64 clients before they time out and retry.
const CLIENTS: usize = if cfg!(debug_assertions) { 16 } else { 64 };
/// Shorter than a long pause, so that a retry meets the paused server's claim.
const PATIENCE: Duration = Duration::from_secs(1);
const GIVE_UP: Duration = Duration::from_secs(120);
/// Where Redis forgets, a client goes back this many submits. Those of all clients fit in a journal.
const LONG_MEMORY: usize = 500;
const HOST: &str = "shop.example";
const OTHER_HOST: &str = "other.example";

/// What a client knows of its submit.
pub struct Heard {
    pub submit: i64,
    /// The different successes that it got.
    pub receipts: Vec<i64>,
    /// It got `duplicate`, which says that it succeeded but gives no receipt.
    pub is_duplicate: bool,
    /// The oldest release that was running when it was first sent.
    pub release: u64,
    /// The newest release that was running when its first receipt came.
    pub answered_by: Option<u64>,
}

impl Heard {
    /// If not, it ended in doubt or its client left.
    pub fn has_succeeded(&self) -> bool {
        self.is_duplicate || !self.receipts.is_empty()
    }
}

/// Where Redis forgets, these submits go to the layer that encrypts.
pub fn is_encrypted(submit: i64) -> bool {
    submit % 2 == 0
}

/// Where there is a reconciler, these submits are sent once, whatever comes of it.
pub fn never_retries(submit: i64) -> bool {
    submit % 5 == 0
}

enum Answer {
    Success(i64),
    Duplicate,
    InDoubt,
    /// The store was unavailable, another run had the submit, or no answer came.
    NotHandled,
    /// The handler failed, or left a doubt with this `Retry-After`.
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
    storm: Storm,
    submits: AtomicI64,
    oldest_release: AtomicU64,
    newest_release: AtomicU64,
    hang_up: Notify,
    stopped: AtomicBool,
}

impl Clients {
    pub fn new(ports: Ports, storm: Storm) -> Self {
        Self {
            requests: 0.into(),
            successes: 0.into(),
            answers: Mutex::default(),
            longest_pause: 0.into(),
            http: Client::builder(TokioExecutor::new()).build_http(),
            ports,
            storm,
            submits: 0.into(),
            oldest_release: 0.into(),
            newest_release: 0.into(),
            hang_up: Notify::new(),
            stopped: false.into(),
        }
    }

    /// Closes the connection of every request under way.
    pub fn hang_up(&self) {
        self.hang_up.notify_waiters();
    }

    pub async fn during_deploy(&self, release: u64, deploy: impl Future<Output = ()>) {
        self.newest_release.store(release, Relaxed);
        deploy.await;
        self.oldest_release.store(release, Relaxed);
    }

    fn note(&self, heard: &mut Heard, answer: &Answer) {
        match answer {
            Answer::Success(receipt) if !heard.receipts.contains(receipt) => {
                heard.receipts.push(*receipt);
                heard.answered_by.get_or_insert(self.newest_release.load(Relaxed));
            }
            Answer::Duplicate => heard.is_duplicate = true,
            _ => {}
        }
    }

    pub fn new_submit(&self) -> Heard {
        let (submit, release) =
            (self.submits.fetch_add(1, Relaxed), self.oldest_release.load(Relaxed));
        Heard { submit, receipts: vec![], is_duplicate: false, release, answered_by: None }
    }

    /// Sends a new submit as far as the step of this kind, which takes effect and stays open.
    pub async fn leave_open(&self, provider: &Provider, kind: Kind) -> Heard {
        let mut submits = std::iter::repeat_with(|| self.new_submit());
        let mut heard = submits.find(|heard| !never_retries(heard.submit)).unwrap();
        provider.lose_reply_to(heard.submit, kind).await;
        let began = Instant::now();
        while !provider.has_lost_the_reply().await {
            assert!(began.elapsed() < GIVE_UP, "submit {} never reaches {kind:?}", heard.submit);
            let answer = self.send(heard.submit, HOST, GIVE_UP).await;
            self.note(&mut heard, &answer);
            sleep(Duration::from_millis(20)).await;
        }
        heard
    }

    /// Sends a submit until a handler has seen it, or it has a final answer.
    pub async fn send_until_handled(&self, heard: &mut Heard) {
        let began = Instant::now();
        loop {
            match self.send(heard.submit, HOST, PATIENCE).await {
                Answer::NotHandled => sleep(Duration::from_millis(20)).await,
                answer => return self.note(heard, &answer),
            }
            assert!(began.elapsed() < GIVE_UP, "submit {} stays refused", heard.submit);
        }
    }

    pub async fn finish(self: Arc<Self>, mut heard: Heard) -> Heard {
        self.insist(&mut heard).await;
        heard
    }

    /// Lets each client finish its submit, and start no other.
    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    pub async fn run(self: Arc<Self>) -> Vec<Heard> {
        let mut clients: JoinSet<_> =
            (0..CLIENTS).map(|_| Arc::clone(&self).client(|_| true)).collect();
        for _ in 0..CLIENTS / 2 {
            clients.spawn(Arc::clone(&self).stand_in());
        }
        clients.join_all().await.into_iter().flatten().collect()
    }

    /// Keeps the traffic going while the renamed step holds up the other clients, which can be all.
    async fn stand_in(self: Arc<Self>) -> Vec<Heard> {
        while !self.stopped.load(Relaxed) && self.oldest_release.load(Relaxed) < RENAMES_A_STEP {
            sleep(Duration::from_millis(100)).await;
        }
        self.client(|release| release == RENAMES_A_STEP).await
    }

    async fn client(self: Arc<Self>, is_active_in: fn(u64) -> bool) -> Vec<Heard> {
        let (mut history, mut left) = (Vec::new(), Vec::new());
        let is_forgetful = self.storm.store.is_forgetful();
        while !self.stopped.load(Relaxed) && is_active_in(self.oldest_release.load(Relaxed)) {
            let mut heard = self.new_submit();
            if self.storm.handler.has_reconciler() && never_retries(heard.submit) {
                let answer = self.send(heard.submit, HOST, PATIENCE).await;
                self.note(&mut heard, &answer);
                left.push(heard);
                continue;
            }
            self.insist(&mut heard).await;
            if heard.has_succeeded() && rand::random_ratio(1, 50) {
                self.send(heard.submit, OTHER_HOST, PATIENCE).await;
            }
            history.push(heard);
            if rand::random_ratio(1, 3) {
                // A failover loses recent records, and a restart loses them all.
                let reach = if is_forgetful && rand::random() { LONG_MEMORY } else { 8 };
                let earlier =
                    rand::random_range(history.len().saturating_sub(reach)..history.len());
                self.insist(&mut history[earlier]).await;
            }
        }
        if is_forgetful {
            // A record that was not restored shows only when its submit is sent again.
            for heard in history.iter_mut().rev().take(LONG_MEMORY) {
                self.insist(heard).await;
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
            let send = || self.send(submit, HOST, PATIENCE);
            let double =
                async { if rand::random_ratio(1, 4) { send().await } else { Answer::NotHandled } };
            let answers: [Answer; 2] = tokio::join!(send(), double).into();
            answers.iter().for_each(|answer| self.note(heard, answer));
            if answers.iter().any(|it| !matches!(it, Answer::TryAgain(_) | Answer::NotHandled)) {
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

    async fn send(&self, submit: i64, host: &str, patience: Duration) -> Answer {
        let port = self.ports[rand::random_range(0..SERVERS)].load(Relaxed);
        if port == 0 {
            return Answer::NotHandled;
        }
        self.requests.fetch_add(1, Relaxed);
        let exchange = timeout(patience, self.exchange(port, submit, host));
        let exchanged = tokio::select! {
            exchanged = exchange => exchanged.ok().flatten(),
            () = self.hang_up.notified() => None,
        };
        let (name, answer) = exchanged.unwrap_or(("none".to_owned(), Answer::NotHandled));
        *self.answers.lock().entry(name).or_default() += 1;
        answer
    }

    async fn exchange(&self, port: u16, submit: i64, host: &str) -> Option<(String, Answer)> {
        let store = self.storm.store;
        let path = if store.is_forgetful() && is_encrypted(submit) { ENCRYPTED_PATH } else { "/" };
        let request = Request::post(format!("http://127.0.0.1:{port}{path}"))
            .header("host", host)
            .header("idempotency-key", submit)
            .body(submit.to_string());
        let (head, body) = self.http.request(request.unwrap()).await.ok()?.into_parts();
        let body = body.collect().await.ok()?.to_bytes();
        let retry_after = head.headers.get("retry-after");
        let retry_after = retry_after.map(|seconds| seconds.to_str().unwrap().parse().unwrap());
        let (name, answer) = match head.headers.get("once-code").map(|code| code.to_str().unwrap())
        {
            Some("in-doubt") if retry_after.is_some() => {
                ("in-doubt, retried", Answer::TryAgain(retry_after))
            }
            Some(code @ "in-doubt") => (code, Answer::InDoubt),
            Some(code @ ("in-flight" | "store-unavailable")) => (code, Answer::NotHandled),
            Some("duplicate") if host == OTHER_HOST => ("duplicate, other host", Answer::Duplicate),
            // A success that was restored has only its status.
            Some(code @ "duplicate") if !store.is_sql() => {
                let problem: serde_json::Value = serde_json::from_slice(&body).unwrap();
                assert_eq!(problem["first_status"], 200, "the first status of submit {submit}");
                (code, Answer::Duplicate)
            }
            Some(code) => panic!("submit {submit} was refused as {code}"),
            None if head.status.is_success() => {
                self.successes.fetch_add(1, Relaxed);
                let is_replay = head.headers.contains_key("idempotent-replayed");
                assert!(!is_replay || host == HOST, "submit {submit} was replayed to {host}");
                let receipt = str::from_utf8(&body).unwrap().parse().unwrap();
                (if is_replay { "replay" } else { "success" }, Answer::Success(receipt))
            }
            None => ("handler failed", Answer::TryAgain(None)),
        };
        Some((name.to_owned(), answer))
    }
}
