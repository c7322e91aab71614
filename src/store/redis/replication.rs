//! Claims that count only once replicas have them. A renewal or a step's opening is one too.
//!
//! `WAIT` covers only the writes of its own connection, and holds up whatever follows it there. So
//! claims have a connection to themselves, and those that are ready together share one `WAIT`.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, Value};
use tokio::sync::{mpsc, oneshot};

use super::failure::{self, refused};
use super::link::Link;
use super::runtimes::OwnedTask;
use crate::store::{StoreError, StoreErrorKind, millis};

/// Claims that can wait for their turn on one server. Further ones are refused.
const QUEUE: usize = 4096;
/// Claims behind one `WAIT`.
const BATCH: usize = 512;

/// How many replicas must confirm a claim, and how soon.
#[derive(Clone, Copy, Debug)]
pub(super) struct Acks {
    pub(super) replicas: u16,
    pub(super) timeout: Duration,
}

pub(super) struct Replicator {
    pub(super) link: Arc<Link>,
    queue: mpsc::Sender<ReplicatedWrite>,
    _worker: OwnedTask,
}

struct ReplicatedWrite {
    /// The write comes last, after whatever prepares for it.
    commands: Vec<Cmd>,
    starts_run: bool,
    reply: oneshot::Sender<Result<Value, StoreError>>,
}

impl Replicator {
    pub(super) fn start(link: Link, acks: Acks) -> Self {
        let link = Arc::new(link);
        let (queue, claims) = mpsc::channel(QUEUE);
        Self { _worker: OwnedTask::spawn(work(Arc::clone(&link), acks, claims)), link, queue }
    }

    /// Gives the reply to the last command. If that applied a write, the replicas have it.
    pub(super) async fn send(
        &self,
        commands: Vec<Cmd>,
        starts_run: bool,
    ) -> Result<Value, StoreError> {
        let (reply, replied) = oneshot::channel();
        self.queue
            .try_send(ReplicatedWrite { commands, starts_run, reply })
            .map_err(|_| refused("too many claims are waiting for Redis replicas"))?;
        replied.await.unwrap_or_else(|_| Err(failure::unreadable()))
    }
}

async fn work(link: Arc<Link>, acks: Acks, mut claims: mpsc::Receiver<ReplicatedWrite>) {
    let mut batch = Vec::new();
    while claims.recv_many(&mut batch, BATCH).await > 0 {
        let session = link.session().await;
        if let Ok(Err(refusal)) = session.as_ref().map(|session| session.admit_claim()) {
            for claim in batch.extract_if(.., |claim| claim.starts_run) {
                let _ = claim.reply.send(Err(refusal.clone()));
            }
        }
        batch.retain(|claim| !claim.reply.is_closed());
        if batch.is_empty() {
            continue;
        }
        // The writes and their `WAIT` use this one connection, even if the link replaces it.
        let confirmed = async {
            let mut connection = session?.connection.clone();
            write(&link, &mut connection, &mut batch).await?;
            if batch.is_empty() { Ok(()) } else { wait(&mut connection, acks).await }
        };
        let outcome = confirmed.await.map(|()| Value::Nil);
        for claim in batch.drain(..) {
            let _ = claim.reply.send(outcome.clone());
        }
    }
}

/// Sends the batch, and answers the claims that wrote nothing: a replay needs no replica.
async fn write(
    link: &Link,
    connection: &mut MultiplexedConnection,
    batch: &mut Vec<ReplicatedWrite>,
) -> Result<(), StoreError> {
    let mut pipeline = Pipeline::with_capacity(batch.len());
    let mut writes = Vec::with_capacity(batch.len());
    for claim in batch.iter_mut() {
        for command in claim.commands.drain(..) {
            pipeline.add_command(command);
        }
        writes.push(pipeline.len() - 1);
    }
    let replies = connection.send_packed_commands(&pipeline, 0, pipeline.len()).await;
    let mut replies = replies.map_err(failure::unanswered)?;
    if replies.len() != pipeline.len() {
        return Err(failure::unreadable());
    }
    for (claim, write) in std::mem::take(batch).into_iter().zip(writes) {
        let reply = std::mem::replace(&mut replies[write], Value::Nil);
        link.note(&reply);
        match reply {
            Value::Nil => batch.push(claim),
            other => drop(claim.reply.send(Ok(other))),
        }
    }
    Ok(())
}

/// Every error here is uncertain, since the writes have landed on the primary.
async fn wait(connection: &mut MultiplexedConnection, acks: Acks) -> Result<(), StoreError> {
    let command = redis::cmd("WAIT").arg(acks.replicas).arg(millis(acks.timeout)).take();
    match command.query_async::<u64>(connection).await {
        Ok(count) if count >= acks.replicas.into() => Ok(()),
        Ok(count) => Err(StoreError::new(
            StoreErrorKind::Uncertain,
            format!("{count} of {} Redis replicas confirmed the claim in time", acks.replicas),
        )),
        Err(error) => Err(StoreError::with_source(
            StoreErrorKind::Uncertain,
            "cannot wait for Redis replicas to confirm the claim",
            error,
        )),
    }
}
