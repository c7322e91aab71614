//! Reading a JSON-RPC response.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::reply::{Reply, is_batch, present};

/// Parse error, invalid request, method not found and invalid params.
const BEFORE_THE_METHOD: [i64; 4] = [-32700, -32600, -32601, -32602];

#[derive(Deserialize)]
struct JsonRpcResponse {
    #[serde(default, deserialize_with = "present")]
    result: Option<IgnoredAny>,
    error: Option<JsonRpcError>,
}

#[derive(Deserialize)]
struct JsonRpcError {
    code: Option<i64>,
}

pub(super) fn parse(body: &[u8]) -> Option<Reply> {
    // Notifications get no reply.
    if matches!(body.trim_ascii(), b"" | b"[]") {
        return Some(Reply::Succeeded);
    }
    Reply::of_json(body, |response: &JsonRpcResponse| match response.error {
        None if response.result.is_some() => Reply::Succeeded,
        // A batch can also hold notifications, which have run and left no trace in the reply.
        Some(JsonRpcError { code: Some(code) })
            if BEFORE_THE_METHOD.contains(&code) && !is_batch(body) =>
        {
            Reply::NotRun
        }
        _ => Reply::Failed,
    })
}
