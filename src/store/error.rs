//! Why a store call failed, and what that says about its write.

use std::borrow::Cow;
use std::sync::Arc;

use crate::BoxError;

/// What a [`StoreError`] says about the write that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// The write may have been applied, or may be applied later. Use this kind if you are not sure.
    Uncertain,
    /// The write was not applied and never will be. It was not sent, or the server rejected it.
    Refused,
    /// As [`Refused`](Self::Refused), because there is no room for the value.
    Full,
    /// The store does not have this operation, so trying again cannot help.
    Unsupported,
}

/// A failed call to a store. Its [`source`](std::error::Error::source) is the driver's own error.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct StoreError(Arc<Failure>);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Failure {
    kind: StoreErrorKind,
    message: Cow<'static, str>,
    source: Option<BoxError>,
}

impl StoreError {
    /// An error with no underlying cause. The message is logged, so keep credentials out of it.
    pub fn new(kind: StoreErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self(Arc::new(Failure { kind, message: message.into(), source: None }))
    }

    /// An error that `source` caused.
    pub fn with_source(
        kind: StoreErrorKind,
        message: impl Into<Cow<'static, str>>,
        source: impl Into<BoxError>,
    ) -> Self {
        Self(Arc::new(Failure { kind, message: message.into(), source: Some(source.into()) }))
    }

    /// What the error says about the write.
    pub fn kind(&self) -> StoreErrorKind {
        self.0.kind
    }
}
