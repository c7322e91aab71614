//! Reading a request's body into memory, within its limits.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use http_body_util::{BodyExt, Empty};

use crate::body::Chunks;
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

#[derive(Default)]
struct Buffer {
    chunks: Chunks,
    share: Option<Share>,
}

impl Buffer {
    fn push(&mut self, chunk: Bytes, declared: usize, bounds: &Bounds) -> Result<(), Rejection> {
        let held = self.chunks.len();
        if chunk.len() > bounds.max_length - held {
            return Err(too_large());
        }
        let length = held + chunk.len();
        if held == 0 {
            bounds.budget.cover(&mut self.share, length, bounds.max_buffered)?;
        } else if length > self.chunks.capacity() {
            let most = if length <= declared { declared } else { bounds.max_length };
            let capacity = held.saturating_mul(2).clamp(length, most);
            bounds.budget.cover(&mut self.share, capacity, bounds.max_buffered)?;
            self.chunks.grow_to(capacity);
        }
        self.chunks.push(chunk);
        Ok(())
    }

    fn finish<B>(mut self, trailers: Option<HeaderMap>) -> (Bytes, Body<B>) {
        let data = self.chunks.take();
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

/// A body up to this size is not counted, so that large uploads cannot crowd small requests out.
/// Its connection takes about as much anyway.
const UNCOUNTED: usize = 16 << 10;

/// The bytes of request bodies that a layer, and those built from it, hold now.
#[derive(Clone, Default)]
pub(crate) struct Budget(Arc<AtomicUsize>);

/// One body's part of the budget, until this is dropped.
struct Share {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    /// Refuses early a body that would not fit now. It takes nothing, or a client could use the
    /// budget up by only declaring lengths.
    fn expect(&self, bytes: usize, limit: usize) -> Result<(), Rejection> {
        let fits = bytes <= UNCOUNTED || bytes <= limit.saturating_sub(self.0.load(Relaxed));
        if fits { Ok(()) } else { Err(spent()) }
    }

    /// Makes `share` cover `bytes`.
    fn cover(
        &self,
        share: &mut Option<Share>,
        bytes: usize,
        limit: usize,
    ) -> Result<(), Rejection> {
        if bytes <= UNCOUNTED {
            return Ok(());
        }
        let share = share.get_or_insert_with(|| Share { budget: self.clone(), bytes: 0 });
        let more = bytes.saturating_sub(share.bytes);
        let add = |used: usize| used.checked_add(more).filter(|used| *used <= limit);
        self.0.fetch_update(Relaxed, Relaxed, add).map_err(|_| spent())?;
        share.bytes += more;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
    }
}

/// Its code is one that every client of the layer already retries.
fn spent() -> Rejection {
    tracing::warn!("refused a request, since the bodies being read fill `max_buffered_bodies`");
    let detail = "The server is receiving too many large requests. Send this one again shortly.";
    Rejection::new(RejectionKind::StoreUnavailable, detail)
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
