//! Whether a cluster's primaries are good enough to start on.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use crate::store::StoreError;
use crate::store::redis::failure::{self, refused};
use crate::store::redis::node::Node;
use crate::store::redis::server::Abilities;

/// Waits until one primary is ready, and then gives the others `grace` to show what they are. One
/// that is down costs only its own slots, but one that is set up wrongly is a mistake to report.
pub(super) async fn check(
    mut unready: Vec<Arc<Node>>,
    grace: Duration,
) -> Result<Abilities, StoreError> {
    let mut checks = FuturesUnordered::new();
    for node in unready.clone() {
        checks.push(async move { (node.check().await, node) });
    }
    let mut outcome = Err(refused("the Redis cluster has no primary"));
    let mut deadline = None;
    loop {
        let next = match deadline {
            None => checks.next().await,
            Some(deadline) => timeout_at(deadline, checks.next()).await.ok().flatten(),
        };
        match next {
            None => break,
            Some((Ok(abilities), node)) => {
                unready.retain(|other| !Arc::ptr_eq(other, &node));
                deadline.get_or_insert(Instant::now() + grace);
                outcome = Ok(abilities);
            }
            Some((Err(error), _)) if failure::is_unfit(&error) => return Err(error),
            Some((Err(error), _)) => {
                tracing::debug!(error = &error as &dyn Error, "cannot use a Redis primary");
                outcome = outcome.or(Err(error));
            }
        }
    }
    let abilities = outcome?;
    for node in unready {
        let server = node.endpoint().to_string();
        tracing::warn!(server, "a primary of the Redis cluster is down, so its slots are refused");
        node.check_later();
    }
    Ok(abilities)
}
