//! One-time form tokens.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use http::request::Parts;

use crate::request::{only, payload};
use crate::{Rejection, RejectionKind};

/// A one-time token for a form. It displays as hexadecimal digits, which need no escaping.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

impl Token {
    /// The name of the form field that brings a token back.
    pub const FIELD: &'static str = "_once";

    pub(super) fn random() -> Self {
        Self(hex::encode(rand::random::<[u8; 16]>()))
    }

    /// The token's text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

/// The token in the form or else in the header, where a browser may put a key of its own.
pub(super) fn find<'a>(
    head: &Parts,
    body: &Bytes,
    in_header: impl FnOnce() -> Result<Option<Cow<'a, str>>, Rejection>,
) -> Result<Vec<u8>, Rejection> {
    let refusal = |detail| Rejection::new(RejectionKind::TokenInvalid, detail);
    let in_form = only(payload::form_fields(head, body, Token::FIELD))
        .map_err(|_| refusal("The request has two form tokens that differ."))?;
    if let Some(token) = in_form {
        return Ok(token);
    }
    let token = in_header().map_err(|_| invalid())?.map(|token| token.as_bytes().to_vec());
    token.ok_or_else(|| refusal("The request has no form token. Load the form again."))
}

pub(super) fn invalid() -> Rejection {
    let detail = "The form has expired or is not yours. Load it again.";
    Rejection::new(RejectionKind::TokenInvalid, detail)
}
