//! The body that the layers hand on, in both directions.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use pin_project_lite::pin_project;

use crate::BoxError;

/// A body that the layers can buffer, and move to a task of its own.
pub(crate) trait SendBody:
    http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static
{
}

impl<B> SendBody for B where B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static
{}

pin_project! {
    /// A request or response body that has passed a layer: `B` as it was, or its buffered bytes.
    pub struct Body<B> {
        #[pin]
        kind: BodyKind<B>,
    }
}

pin_project! {
    #[project = BodyKindProjection]
    enum BodyKind<B> {
        Untouched { #[pin] body: B },
        Buffered { data: Bytes, trailers: Option<Box<HeaderMap>> },
        // The mutex is there only to keep `Body<B>` as `Sync` as `B` is.
        Streamed { body: crate::sync::Mutex<UnsyncBoxBody<Bytes, BoxError>> },
    }
}

impl<B> Body<B> {
    pub(crate) fn untouched(body: B) -> Self {
        Self { kind: BodyKind::Untouched { body } }
    }

    pub(crate) fn buffered(data: Bytes, trailers: Option<HeaderMap>) -> Self {
        Self { kind: BodyKind::Buffered { data, trailers: trailers.map(Box::new) } }
    }

    pub(crate) fn streamed(
        body: impl http_body::Body<Data = Bytes, Error = BoxError> + Send + 'static,
    ) -> Self {
        Self { kind: BodyKind::Streamed { body: UnsyncBoxBody::new(body).into() } }
    }
}

#[cfg(feature = "axum")]
impl Body<axum::body::Body> {
    /// Unwraps where it can, so that an untouched body costs no allocation.
    pub(crate) fn into_axum(self) -> axum::body::Body {
        match self.kind {
            BodyKind::Untouched { body } => body,
            kind => axum::body::Body::new(Self { kind }),
        }
    }
}

impl<B> Default for Body<B> {
    fn default() -> Self {
        Self::buffered(Bytes::new(), None)
    }
}

impl<B> http_body::Body for Body<B>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.project().kind.project() {
            BodyKindProjection::Untouched { body } => body.poll_frame(cx).map_err(Into::into),
            BodyKindProjection::Buffered { data, trailers } if data.is_empty() => {
                Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(*trailers))))
            }
            BodyKindProjection::Buffered { data, .. } => {
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(data)))))
            }
            BodyKindProjection::Streamed { body } => Pin::new(body.get_mut()).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            BodyKind::Untouched { body } => body.is_end_stream(),
            BodyKind::Buffered { data, trailers } => data.is_empty() && trailers.is_none(),
            BodyKind::Streamed { .. } => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            BodyKind::Untouched { body } => body.size_hint(),
            BodyKind::Buffered { data, trailers: None } => SizeHint::with_exact(data.len() as u64),
            // With a known length HTTP/1.1 is not chunked, and so could not carry the trailers.
            BodyKind::Buffered { .. } => SizeHint::default(),
            BodyKind::Streamed { body } => body.lock().size_hint(),
        }
    }
}

impl<B> fmt::Debug for Body<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}

/// Joins a body's chunks. A single chunk, the usual case, is not copied.
#[derive(Default)]
pub(crate) struct Chunks {
    only: Bytes,
    joined: Vec<u8>,
}

impl Chunks {
    pub(crate) fn len(&self) -> usize {
        self.only.len() + self.joined.len()
    }

    /// How many bytes can be joined with no new allocation.
    pub(crate) fn capacity(&self) -> usize {
        self.joined.capacity()
    }

    pub(crate) fn grow_to(&mut self, capacity: usize) {
        self.joined.reserve_exact(capacity.saturating_sub(self.joined.len()));
    }

    pub(crate) fn push(&mut self, chunk: Bytes) {
        if self.len() == 0 {
            self.only = chunk;
        } else {
            self.joined.extend_from_slice(&std::mem::take(&mut self.only));
            self.joined.extend_from_slice(&chunk);
        }
    }

    pub(crate) fn take(&mut self) -> Bytes {
        let Self { only, joined } = std::mem::take(self);
        if joined.is_empty() { only } else { joined.into() }
    }
}
