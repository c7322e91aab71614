//! Claims that count only once replicas have them. A renewal or a step's opening is one too.
//!
//! `WAIT` covers only the writes of its own connection, and holds up whatever follows it there. So
//! claims have a connection to themselves, and those that are ready together share one `WAIT`.

use std::sync::Arc;

use redis::{Cmd, Value};
use tokio::sync::{mpsc, oneshot};

use super::failure::{self, refused};
use super::link::Link;
use super::runtimes::OwnedTask;
use super::session::RedisSession;
use super::settings::RedisSettings;
use super::watch::ServerWatch;
use crate::store::{StoreError, StoreErrorKind, millis};

/// Claims that can wait for their turn on one server. Further ones are refused.
const QUEUE: usize = 4096;
/// Claims behind one `WAIT`.
const BATCH: usize = 512;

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
    pub(super) fn start(link: Link, watch: Arc<ServerWatch>) -> Self {
        let link = Arc::new(link);
        let (queue, claims) = mpsc::channel(QUEUE);
        Self { _worker: OwnedTask::spawn(work(Arc::clone(&link), watch, claims)), link, queue }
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

async fn work(
    link: Arc<Link>,
    watch: Arc<ServerWatch>,
    mut claims: mpsc::Receiver<ReplicatedWrite>,
) {
    let mut batch = Vec::new();
    while claims.recv_many(&mut batch, BATCH).await > 0 {
        let session = link.session().await;
        if let (Ok(_), Err(refusal)) = (&session, watch.admit_claim()) {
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
            let session = session?;
            write(&session, &mut batch).await?;
            if batch.is_empty() { Ok(()) } else { wait(&session, &watch.settings).await }
        };
        let outcome = confirmed.await.map(|()| Value::Nil);
        for claim in batch.drain(..) {
            let _ = claim.reply.send(outcome.clone());
        }
    }
}

/// Sends the batch, and answers the claims that wrote nothing: a replay needs no replica.
async fn write(session: &RedisSession, batch: &mut Vec<ReplicatedWrite>) -> Result<(), StoreError> {
    let commands = batch.iter_mut().flat_map(|claim| claim.commands.iter_mut().map(Cmd::take));
    let commands = commands.collect();
    let mut replies = session.exchange(commands).await?.into_iter();
    for claim in std::mem::take(batch) {
        match replies.by_ref().take(claim.commands.len()).last() {
            Some(Value::Nil) => batch.push(claim),
            other => drop(claim.reply.send(other.ok_or_else(failure::unreadable))),
        }
    }
    Ok(())
}

/// Every error here is uncertain, since the writes have landed on the primary.
async fn wait(session: &RedisSession, settings: &RedisSettings) -> Result<(), StoreError> {
    let replicas = settings.replica_acks;
    let command = redis::cmd("WAIT").arg(replicas).arg(millis(settings.replica_timeout)).take();
    let cause = match session.send(&command).await {
        Ok(Value::Int(count)) if count >= replicas.into() => return Ok(()),
        Ok(Value::Int(count)) => {
            let message =
                format!("{count} of {replicas} Redis replicas confirmed the claim in time");
            return Err(StoreError::new(StoreErrorKind::Uncertain, message));
        }
        Ok(other) => failure::of_reply(other),
        Err(error) => error,
    };
    let message = "cannot wait for Redis replicas to confirm the claim";
    Err(StoreError::with_source(StoreErrorKind::Uncertain, message, cause))
}
