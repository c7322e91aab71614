//! One server of a quorum, which gets its calls in the order in which they were made.
//!
//! A caller leaves as soon as a majority has answered, so a slow server can still owe a claim when
//! the release comes. One queue keeps the release behind it, and bounds what a frozen server holds
//! up. Scripts go by their source, since a second try after `NOSCRIPT` would break the order.

use std::sync::Arc;

use redis::{Cmd, Value};
use tokio::sync::mpsc;

use crate::store::StoreError;
use crate::store::redis::command;
use crate::store::redis::endpoint::Endpoint;
use crate::store::redis::failure::refused;
use crate::store::redis::handshake::{self, LinkNeeds, ServerRole};
use crate::store::redis::link::Link;
use crate::store::redis::node::RedisSettings;
use crate::store::redis::runtimes::OwnedTask;
use crate::store::redis::watch::ServerWatch;

/// Calls that can wait for their turn. Further ones count as failed on this server.
const QUEUE: usize = 4096;
/// Calls that are sent together.
const BATCH: usize = 512;
/// Releases kept for a server that is away. The oldest matter, as their claims may have landed.
const OWED: usize = 1024;

pub(super) struct Voter {
    link: Arc<Link>,
    pub(super) watch: Arc<ServerWatch>,
    queue: mpsc::Sender<VoterCall>,
    _worker: OwnedTask,
}

pub(super) struct VoterCall {
    pub(super) command: Cmd,
    /// A release that fails is sent again ahead of the next call, to save waiting for its lease.
    pub(super) is_release: bool,
    pub(super) voter: usize,
    pub(super) round: u32,
    pub(super) replies: mpsc::UnboundedSender<VoterReply>,
}

pub(super) struct VoterReply {
    pub(super) voter: usize,
    pub(super) round: u32,
    pub(super) value: Result<Value, StoreError>,
}

impl VoterCall {
    fn answer(self, value: Result<Value, StoreError>) {
        let _ = self.replies.send(VoterReply { voter: self.voter, round: self.round, value });
    }
}

impl Voter {
    /// Starts to connect, and returns at once.
    pub(super) fn open(endpoint: Endpoint, settings: &RedisSettings) -> Self {
        let watch = settings.watches.of(endpoint.to_string());
        let needs = LinkNeeds {
            role: ServerRole::Primary,
            waits_for_replicas: false,
            watch: Arc::clone(&watch),
        };
        let link = Arc::new(Link::open(endpoint, Some(needs), settings.response_timeout));
        let (queue, calls) = mpsc::channel(QUEUE);
        Self { _worker: OwnedTask::spawn(work(Arc::clone(&link), calls)), link, watch, queue }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        self.link.endpoint()
    }

    /// Waits for the first attempt to connect.
    pub(super) async fn check(&self) -> Result<(), StoreError> {
        if self.link.session().await?.hides_role {
            handshake::warn_of_hidden_role(&self.endpoint().to_string());
        }
        Ok(())
    }

    /// Every call gets one reply.
    pub(super) fn send(&self, call: VoterCall) {
        if let Err(full) = self.queue.try_send(call) {
            let message = format!("too many calls are waiting for Redis at {}", self.endpoint());
            full.into_inner().answer(Err(refused(message)));
        }
    }
}

async fn work(link: Arc<Link>, mut calls: mpsc::Receiver<VoterCall>) {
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
async fn exchange(
    link: &Link,
    owed: &[Cmd],
    batch: &[VoterCall],
) -> Result<Vec<Value>, StoreError> {
    let mut connection = link.session().await?.connection.clone();
    let calls = batch.iter().map(|call| &call.command);
    let commands: Vec<_> = owed.iter().chain(calls).cloned().collect();
    Ok(command::exchange(&mut connection, commands).await?.split_off(owed.len()))
}
