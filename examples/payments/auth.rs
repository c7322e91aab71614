//! Authentication by a secret token. It sits outside the layer, whose scope is the `User`.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use headers::authorization::Bearer;
use headers::{Authorization, HeaderMapExt};
use sha2::{Digest, Sha256};

#[derive(Clone, Copy)]
pub struct User(pub i64);

/// Holds digests, so the time that a lookup takes tells nothing of a token.
#[derive(Clone)]
pub struct Tokens(Arc<HashMap<[u8; 32], User>>);

impl Tokens {
    pub fn new<'a>(tokens: impl IntoIterator<Item = (&'a str, User)>) -> Self {
        Self(Arc::new(tokens.into_iter().map(|(token, user)| (digest(token), user)).collect()))
    }
}

pub async fn authenticate(
    State(tokens): State<Tokens>,
    mut request: Request,
) -> Result<Request, StatusCode> {
    let bearer = request.headers().typed_get::<Authorization<Bearer>>();
    let user = bearer.and_then(|bearer| tokens.0.get(&digest(bearer.token())));
    request.extensions_mut().insert(*user.ok_or(StatusCode::UNAUTHORIZED)?);
    Ok(request)
}

fn digest(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}
