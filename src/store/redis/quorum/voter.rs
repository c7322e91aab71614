//! One server of a quorum, which gets its calls in the order in which they were made.
//!
//! A caller leaves as soon as a majority has answered, so a slow server can still owe a claim when
//! the release comes. One queue keeps the release behind it, and bounds what a frozen server holds
//! up. Scripts go by their source, since a second try after `NOSCRIPT` would break the order.

use std::sync::Arc;

use redis::{Cmd, Value};
use tokio::sync::mpsc;

use crate::store::StoreError;
use crate::store::redis::failure::refused;
use crate::store::redis::node::Node;
use crate::store::redis::runtimes::OwnedTask;

/// Calls that can wait for their turn. Further ones count as failed on this server.
const QUEUE: usize = 4096;
/// Calls that are sent together.
const BATCH: usize = 512;
/// Releases kept for a server that is away. The oldest matter, as their claims may have landed.
const OWED: usize = 1024;

pub(super) struct Voter {
    pub(super) node: Arc<Node>,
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
    pub(super) fn new(node: Arc<Node>) -> Self {
        let (queue, calls) = mpsc::channel(QUEUE);
        Self { _worker: OwnedTask::spawn(work(Arc::clone(&node), calls)), node, queue }
    }

    /// Every call gets one reply.
    pub(super) fn send(&self, call: VoterCall) {
        if let Err(full) = self.queue.try_send(call) {
            let message =
                format!("too many calls are waiting for Redis at {}", self.node.endpoint());
            full.into_inner().answer(Err(refused(message)));
        }
    }
}

async fn work(node: Arc<Node>, mut calls: mpsc::Receiver<VoterCall>) {
    let (mut batch, mut owed) = (Vec::new(), Vec::new());
    while calls.recv_many(&mut batch, BATCH).await > 0 {
        let commands = owed.iter().chain(batch.iter().map(|call| &call.command)).cloned().collect();
        match async { node.session().await?.exchange(commands).await }.await {
            Ok(replies) => {
                let replies = replies.into_iter().skip(owed.len());
                owed.clear();
                for (call, reply) in batch.drain(..).zip(replies) {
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
