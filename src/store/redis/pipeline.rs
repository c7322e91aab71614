//! Several commands in one round trip.

use redis::aio::ConnectionLike;
use redis::{Cmd, Pipeline, Value};

use super::failure;
use crate::store::StoreError;

/// Sends the commands with no other between them, and gives one reply for each. The server's
/// errors are replies.
pub(super) async fn exchange(
    connection: &mut impl ConnectionLike,
    commands: impl IntoIterator<Item = Cmd>,
) -> Result<Vec<Value>, StoreError> {
    let mut pipeline = Pipeline::new();
    for command in commands {
        pipeline.add_command(command);
    }
    let replies = connection.req_packed_commands(&pipeline, 0, pipeline.len()).await;
    let replies = replies.map_err(failure::unanswered)?;
    if replies.len() == pipeline.len() { Ok(replies) } else { Err(failure::unreadable()) }
}
