use serde_json::Value;
use tower_once::Outcome;

pub fn judge(_: &http::HeaderMap, body: &[u8]) -> Option<Outcome> {
    let succeeded = |reply: &Value| reply["error"].is_null();
    match serde_json::from_slice(body) {
        Ok(Value::Array(batch)) => (!batch.iter().all(succeeded)).then_some(Outcome::Unknown),
        Ok(reply) if succeeded(&reply) => None,
        Ok(reply) => match reply["error"]["code"].as_i64() {
            Some(-32700 | -32602..=-32600) => Some(Outcome::Failed),
            _ => Some(Outcome::Unknown),
        },
        Err(_) if body.is_empty() => None, // a notification
        Err(_) => Some(Outcome::Unknown),
    }
}
