//! Getting a handler's response to the client, with the record written before it has the whole.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::Either;
use http::Response;
use http::response::Parts;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::SendBody;
use crate::engine::{Claim, Ending, Unit};
use crate::response::Ruling;
use crate::response::capture::{Capture, End};
use crate::{Body, Rejection};

/// Settles in place if the body is all there, and otherwise streams it from a task.
pub(super) fn deliver<B: SendBody>(
    claim: Claim,
    head: Parts,
    mut capture: Capture<B>,
) -> impl Future<Output = Response<Body<B>>> {
    // No waker is needed: a body that is not ready is polled again by its task.
    let end = match capture.poll_ahead(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(end) => end,
        Poll::Pending => None,
    };
    let Some(end @ End::Complete(_)) = end else {
        return Either::Right(Box::pin(stream(claim, head, capture, end)));
    };
    let (conclusion, data) = capture.conclude(&end);
    let response = Response::from_parts(head, Body::buffered(data, end.into_trailers()));
    Either::Left(claim.settle(conclusion.into_ending()).map(|()| response))
}

/// `end` is how the body broke, if it already has.
async fn stream<B: SendBody>(
    claim: Claim,
    head: Parts,
    mut capture: Capture<B>,
    end: Option<End>,
) -> Response<Body<B>> {
    let head_is_all = capture.head_is_all();
    let (client, body) = capture.pipe();
    let (settled, has_settled) = oneshot::channel::<()>();
    Arc::clone(claim.engine()).spawn(async move {
        let end = match end {
            Some(end) => end,
            None => {
                claim.supervise(capture.stream(&client)).await.unwrap_or_else(|_| End::overrun())
            }
        };
        let (conclusion, last) = capture.conclude(&end);
        claim.settle(conclusion.into_ending()).await;
        client.finish(last, end);
        drop(settled);
    });
    if head_is_all {
        let _ = has_settled.await;
    }
    Response::from_parts(head, Body::streamed(body))
}

/// Buffers the response, and lets the client hear of success only after the commit.
pub(super) async fn commit<B: SendBody>(
    claim: Claim,
    unit: &Arc<Unit>,
    head: Parts,
    mut capture: Capture<B>,
) -> Result<Response<Body<B>>, Rejection> {
    let engine = Arc::clone(claim.engine());
    let end = claim.supervise(poll_fn(|cx| capture.poll_ahead(cx))).await;
    let (conclusion, rest) = match end.unwrap_or_else(|_| Some(End::overrun())) {
        Some(end @ End::Complete(_)) => {
            let (conclusion, data) = capture.conclude(&end);
            (conclusion, Ok(Body::buffered(data, end.into_trailers())))
        }
        Some(End::Broken(error)) => {
            drop(capture);
            unit.roll_back(claim, Ending::Failed).await;
            return Err(Rejection::unavailable(error));
        }
        None => match capture.conclude_early(&head) {
            Some(conclusion) => (conclusion, Err(capture)),
            None => {
                drop(capture);
                unit.roll_back(claim, Ending::Failed).await;
                let cure = "a transactional gRPC stream must fit in `max_response_body`: raise it";
                return Err(Rejection::misconfigured(cure));
            }
        },
    };
    if conclusion.ruling == Ruling::TookEffect {
        unit.commit(claim, conclusion.answer).await.map_err(Rejection::unavailable)?;
    } else {
        unit.roll_back(claim, conclusion.into_ending()).await;
    }

    let body = rest.unwrap_or_else(|mut capture| {
        let (client, body) = capture.pipe();
        let max_run = engine.max_run();
        engine.spawn(async move {
            let end =
                timeout(max_run, capture.stream(&client)).await.unwrap_or_else(|_| End::overrun());
            client.finish(capture.conclude(&end).1, end);
        });
        Body::streamed(body)
    });
    Ok(Response::from_parts(head, body))
}
