//! Asking a cluster for its map.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::Value;
use tokio::time::{sleep, timeout};

use super::slots::{self, Range};
use crate::store::StoreError;
use crate::store::redis::endpoint::Endpoint;
use crate::store::redis::failure::{self, refused, refused_by};
use crate::store::redis::link::Link;
use crate::store::redis::server::Role;

/// How long a node has before the next one is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);

/// The map of the first of these nodes to give a whole one within `patience`.
pub(super) async fn survey(
    nodes: &[Endpoint],
    patience: Duration,
) -> Result<Vec<Range>, StoreError> {
    // The application's function has its own time limit, and its answer then serves these links.
    if let Some(node) = nodes.first() {
        node.credentials().await?;
    }
    let ask_in_turn = |(node, turn): (&Endpoint, u32)| {
        let node = node.clone();
        async move {
            sleep(HEAD_START * turn).await;
            let answer = timeout(patience, ask(&node, patience)).await;
            answer.unwrap_or_else(|_| Err(failure::silent(&node)))
        }
    };
    let mut answers: FuturesUnordered<_> = nodes.iter().zip(0..).map(ask_in_turn).collect();
    let mut first_error = None;
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(ranges) => return Ok(ranges),
            Err(error) => drop(first_error.get_or_insert(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| refused("no node of the Redis cluster was given")))
}

/// Uses a connection of its own, since the node can be a replica or a seed that holds nothing.
async fn ask(node: &Endpoint, patience: Duration) -> Result<Vec<Range>, StoreError> {
    let link = Link::open(node.clone(), Role::Informant, patience);
    // So a missing permission shows at connect, and not at the first migration. Redis Enterprise
    // turns the command down in other words, and never asks for it.
    let asking = link.send(&redis::cmd("ASKING")).await?;
    if failure::has_code(&asking, "NOPERM") {
        answer(node, asking)?;
    }
    let reply = answer(node, link.send(&slots::question()).await?)?;
    slots::ranges(&reply, node.address())
        .ok_or_else(|| refused(format!("Redis at {node} does not name a primary for every slot")))
}

fn answer(node: &Endpoint, reply: Value) -> Result<Value, StoreError> {
    match reply {
        Value::ServerError(error) => {
            Err(refused_by(format!("cannot use Redis at {node} as a cluster: {error}"), error))
        }
        reply => Ok(reply),
    }
}
