use serde_json::Value;
use tower_once::Outcome;

pub fn judge(_: &http::HeaderMap, body: &[u8]) -> Option<Outcome> {
    let Ok(Value::Object(reply)) = serde_json::from_slice(body) else {
        return Some(Outcome::Unknown);
    };
    match (reply.get("errors").and_then(|errors| errors.get(0)), reply.get("data")) {
        (None, _) => None,
        (Some(_), None) => Some(Outcome::Failed),
        (Some(_), Some(_)) => Some(Outcome::Unknown),
    }
}
