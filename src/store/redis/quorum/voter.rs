//! One server of a quorum, which gets its calls in the order in which they were made.
//!
//! A caller leaves as soon as a majority has answered, so a slow server can still owe a claim when
//! the release comes. One queue keeps the release behind it, and bounds what a frozen server holds
//! up. Scripts go by their source, since a second try after `NOSCRIPT` would break the order.

use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, InfoDict, Value};
use tokio::sync::mpsc;

use crate::store::StoreError;
use crate::store::redis::Task;
use crate::store::redis::endpoint::Endpoint;
use crate::store::redis::eviction::Eviction;
use crate::store::redis::failure::refused;
use crate::store::redis::link::Link;
use crate::store::redis::pipeline;
use crate::store::redis::server::{self, Role};

/// Calls that can wait for their turn. Further ones count as failed on this server.
const QUEUE: usize = 4096;
/// Calls that are sent together.
const BATCH: usize = 512;
/// Releases kept for a server that is away. The oldest matter, as their claims may have landed.
const OWED: usize = 1024;

pub(super) struct Voter {
    link: Arc<Link>,
    queue: mpsc::Sender<Call>,
    _worker: Task,
}

pub(super) struct Call {
    pub(super) command: Cmd,
    /// A release that fails is sent again ahead of the next call, to save waiting for its lease.
    pub(super) is_release: bool,
    pub(super) voter: usize,
    pub(super) round: u32,
    pub(super) replies: mpsc::UnboundedSender<Reply>,
}

pub(super) struct Reply {
    pub(super) voter: usize,
    pub(super) round: u32,
    pub(super) value: Result<Value, StoreError>,
}

impl Call {
    fn answer(self, value: Result<Value, StoreError>) {
        let _ = self.replies.send(Reply { voter: self.voter, round: self.round, value });
    }
}

impl Voter {
    /// Starts to connect, and returns at once.
    pub(super) fn open(endpoint: Endpoint, response_timeout: Duration) -> Self {
        let link = Arc::new(Link::open(endpoint, Role::Primary, response_timeout));
        let (queue, calls) = mpsc::channel(QUEUE);
        Self { _worker: Task::spawn(work(Arc::clone(&link), calls)), link, queue }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        self.link.endpoint()
    }

    /// Waits for the first attempt to connect. Gives the id of the server's process, unless hidden.
    pub(super) async fn check(&self) -> Result<Option<String>, StoreError> {
        let session = self.link.session().await?;
        if session.role.is_none() {
            server::warn_of_hidden_role(&self.endpoint().to_string());
        }
        if session.hangs_up {
            return Ok(None);
        }
        let report = self.link.send(&redis::cmd("INFO")).await?;
        Eviction::default().note(&self.endpoint().to_string(), report.clone());
        Ok(redis::from_redis_value(report).ok().and_then(|info: InfoDict| info.get("run_id")))
    }

    /// Every call gets one reply.
    pub(super) fn send(&self, call: Call) {
        if let Err(full) = self.queue.try_send(call) {
            let message = format!("too many calls are waiting for Redis at {}", self.endpoint());
            full.into_inner().answer(Err(refused(message)));
        }
    }
}

async fn work(link: Arc<Link>, mut calls: mpsc::Receiver<Call>) {
    let (mut batch, mut owed) = (Vec::new(), Vec::new());
    while calls.recv_many(&mut batch, BATCH).await > 0 {
        match exchange(&link, &owed, &batch).await {
            Ok(replies) => {
                owed.clear();
                for (call, reply) in batch.drain(..).zip(replies) {
                    link.note(&reply);
                    call.answer(Ok(reply));
                }
            }
            Err(error) => {
                for call in batch.drain(..) {
                    if call.is_release && owed.len() < OWED {
                        owed.push(call.command.clone());
                    }
                    call.answer(Err(error.clone()));
                }
            }
        }
    }
}

/// Gives one reply for each call of the batch.
async fn exchange(link: &Link, owed: &[Cmd], batch: &[Call]) -> Result<Vec<Value>, StoreError> {
    let mut connection = link.connection().await?;
    let calls = batch.iter().map(|call| &call.command);
    let commands: Vec<_> = owed.iter().chain(calls).cloned().collect();
    Ok(pipeline::exchange(&mut connection, commands).await?.split_off(owed.len()))
}
