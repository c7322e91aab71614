//! Reading a request's body into memory, up to a limit.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_LENGTH;

use crate::BoxError;
use crate::body::Chunks;
use crate::deadline::Deadline;
use crate::response::{Rejection, RejectionKind};

/// Returns the data and the trailers. A body that declares too much is not read at all.
pub(crate) async fn read<B>(
    headers: &HeaderMap,
    body: B,
    max_length: usize,
    max_time: Duration,
) -> Result<(Bytes, Option<HeaderMap>), Rejection>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    let too_large =
        || Rejection::new(RejectionKind::BodyTooLarge, "The request's body is too large.");
    let unreadable =
        || Rejection::new(RejectionKind::BodyUnreadable, "The request's body broke off.");
    let content_length = || headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
    let hint = body.size_hint();
    if hint.exact().or_else(content_length).unwrap_or(hint.lower()) > max_length as u64 {
        return Err(too_large());
    }

    let mut body = pin!(body);
    let mut deadline = Deadline::after(max_time);
    let (mut chunks, mut trailers) = (Chunks::default(), None);
    loop {
        let frame = poll_fn(|cx| deadline.check(body.as_mut().poll_frame(cx), cx)).await;
        let Some(frame) = frame.map_err(|elapsed| unreadable().caused_by(elapsed))? else {
            return Ok((chunks.take(), trailers));
        };
        let frame = frame.map_err(|error| {
            let error = error.into();
            if is_outer_limit(&*error) { too_large() } else { unreadable().caused_by(error) }
        })?;
        match frame.into_data() {
            Ok(chunk) if chunk.len() > max_length - chunks.len() => return Err(too_large()),
            Ok(chunk) => chunks.push(chunk),
            Err(frame) => trailers = frame.into_trailers().ok(),
        }
    }
}

/// Whether a body limit around the layer cut the body off.
fn is_outer_limit(error: &(dyn std::error::Error + 'static)) -> bool {
    std::iter::successors(Some(error), |error| error.source())
        .any(|error| error.is::<http_body_util::LengthLimitError>())
}
