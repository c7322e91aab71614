use axum::body::{Body, to_bytes};
use axum::middleware::{Next, from_fn};
use axum::{Router, extract::Request, response::Response};
use http::{HeaderMap, StatusCode};
use tower_once::{ConfigError, Identity, OnceLayer, Outcome};

/// Reads a 200, and gives `None` for a success.
pub type Judge = fn(&HeaderMap, &[u8]) -> Option<Outcome>;

pub fn guard(api: Router, once: &OnceLayer, judge: Judge) -> Result<Router, ConfigError> {
    let state_outcome = from_fn(move |request: Request, next: Next| async move {
        let is_guarded = request.headers().contains_key("idempotency-key");
        let response = next.run(request).await;
        if !is_guarded || response.status() != StatusCode::OK {
            return Ok(response);
        }
        let (mut head, body) = response.into_parts();
        let body = to_bytes(body, 16 << 20).await.or(Err(StatusCode::INTERNAL_SERVER_ERROR))?;
        if let Some(outcome) = judge(&head.headers, &body) {
            head.extensions.get_or_insert(outcome); // the handler's own comes first
        }
        Ok::<_, StatusCode>(Response::from_parts(head, Body::from(body)))
    });
    // Connect sends `aborted`, which invites a retry, as 409.
    let once = once.to_builder().identity(Identity::KeyIfPresent).final_refusals([]).build()?;
    Ok(api.route_layer(state_outcome).route_layer(once))
}
