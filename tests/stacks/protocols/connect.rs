use serde_json::Value;
use tower_once::Outcome;

pub fn judge(headers: &http::HeaderMap, mut body: &[u8]) -> Option<Outcome> {
    if !headers.get("content-type")?.as_bytes().starts_with(b"application/connect+") {
        return None;
    }
    // Each message follows a byte of flags and its length. The flag 2 marks the last.
    while let Some(([flags, length @ ..], rest)) = body.split_first_chunk::<5>() {
        if flags & 2 != 0 {
            let end = serde_json::from_slice::<Value>(rest);
            return (!end.is_ok_and(|end| end["error"].is_null())).then_some(Outcome::Unknown);
        }
        body = rest.get(u32::from_be_bytes(*length) as usize..).unwrap_or_default();
    }
    Some(Outcome::Unknown)
}
