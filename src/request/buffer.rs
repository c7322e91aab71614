//! Reading a request's body into memory, within its limits.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use http_body_util::{BodyExt, Empty};

use super::budget::{Budget, Share};
use crate::deadline::Deadline;
use crate::response::{Rejection, RejectionKind, grpc};
use crate::{Body, BoxError};

pub(crate) struct Bounds<'a> {
    pub(crate) max_length: usize,
    pub(crate) max_time: Duration,
    /// For gRPC, whose client may be waiting for a reply.
    pub(crate) max_stream_pause: Duration,
    pub(crate) budget: &'a Budget,
    pub(crate) max_buffered: usize,
}

/// Returns the data, and the body for the handler. One that declares too much is not read at all.
pub(crate) async fn read<B>(
    headers: &HeaderMap,
    body: B,
    bounds: &Bounds<'_>,
) -> Result<(Bytes, Body<B>), Rejection>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    let content_length = || headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
    let hint = body.size_hint();
    let declared = hint.exact().or_else(content_length).unwrap_or(hint.lower());
    let declared = usize::try_from(declared).ok().filter(|length| *length <= bounds.max_length);
    let declared = declared.ok_or_else(too_large)?;
    bounds.budget.expect(declared, bounds.max_buffered)?;

    let mut body = pin!(body);
    let mut deadline = Deadline::after(bounds.max_time);
    let (mut buffer, mut trailers) = (Buffer::default(), None);
    loop {
        let mut pause = Deadline::after(bounds.max_stream_pause);
        let frame = poll_fn(|cx| {
            let poll = deadline.check(body.as_mut().poll_frame(cx), cx).map_err(broke_off);
            if poll.is_pending() && grpc::is_grpc(headers) {
                return pause.check(poll, cx).map(|frame| frame.map_err(stalled)?);
            }
            poll
        });
        let Some(frame) = frame.await? else {
            return Ok(buffer.finish(trailers));
        };
        match frame.map_err(broke_off)?.into_data() {
            Ok(chunk) => buffer.push(chunk, declared, bounds)?,
            Err(frame) => trailers = frame.into_trailers().ok(),
        }
    }
}

/// Joins a body's chunks. A single chunk, the usual case, is not copied.
#[derive(Default)]
struct Buffer {
    only: Bytes,
    joined: Vec<u8>,
    share: Option<Share>,
}

impl Buffer {
    fn push(&mut self, chunk: Bytes, declared: usize, bounds: &Bounds) -> Result<(), Rejection> {
        let held = self.only.len() + self.joined.len();
        if chunk.len() > bounds.max_length - held {
            return Err(too_large());
        }
        let length = held + chunk.len();
        if held == 0 {
            self.only = chunk;
            return bounds.budget.cover(&mut self.share, length, bounds.max_buffered);
        }
        if length > self.joined.capacity() {
            let most = if length <= declared { declared } else { bounds.max_length };
            let capacity = held.saturating_mul(2).clamp(length, most);
            bounds.budget.cover(&mut self.share, capacity, bounds.max_buffered)?;
            self.joined.reserve_exact(capacity - self.joined.len());
        }
        self.joined.extend_from_slice(&std::mem::take(&mut self.only));
        self.joined.extend_from_slice(&chunk);
        Ok(())
    }

    fn finish<B>(self, trailers: Option<HeaderMap>) -> (Bytes, Body<B>) {
        let data = if self.joined.is_empty() { self.only } else { self.joined.into() };
        let Some(share) = self.share else {
            return (data.clone(), Body::buffered(data, trailers));
        };
        // The share ends with the body and not with its bytes, which a handler may keep for good.
        let body = Body::<Empty<Bytes>>::buffered(data.clone(), trailers).map_err(move |error| {
            let _held = &share;
            error
        });
        (data, Body::streamed(body))
    }
}

fn too_large() -> Rejection {
    Rejection::new(RejectionKind::BodyTooLarge, "The request's body is too large.")
}

fn broke_off(error: impl Into<BoxError>) -> Rejection {
    let error = error.into();
    if is_outer_limit(&*error) {
        return too_large();
    }
    Rejection::new(RejectionKind::BodyUnreadable, "The request's body was cut off.")
        .caused_by(error)
}

fn stalled(elapsed: io::Error) -> Rejection {
    tracing::warn!(
        "refused a gRPC call with a key that was silent for `max_stream_pause`: if its client waits \
         for replies, `skip` the method or use `Payload::Ignore`"
    );
    let detail = "A call with a key must send all its messages before it waits for a reply.";
    Rejection::new(RejectionKind::BodyUnreadable, detail).caused_by(elapsed)
}

/// Whether a body limit around the layer cut the body off.
fn is_outer_limit(error: &(dyn std::error::Error + 'static)) -> bool {
    std::iter::successors(Some(error), |error| error.source())
        .any(|error| error.is::<http_body_util::LengthLimitError>())
}
