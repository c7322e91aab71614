//! Responses that cannot be settled in place. The client never has the whole before the record.

use std::future::poll_fn;
use std::sync::Arc;

use http::Response;
use http::response::Parts;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::SendBody;
use crate::engine::{Ending, Run};
use crate::response::Ruling;
use crate::response::capture::Capture;
use crate::response::pipe::End;
use crate::{Body, Rejection};

/// Streams the body from a task. `end` is how it broke, if it already has.
pub(super) async fn stream<B: SendBody>(
    run: Run,
    head: Parts,
    mut capture: Capture<B>,
    end: Option<End>,
) -> Response<Body<B>> {
    let head_is_all = capture.head_is_all();
    let (client, body) = capture.pipe();
    let (settled, has_settled) = oneshot::channel::<()>();
    Arc::clone(&run.engine().shared.tasks).spawn(async move {
        let end = match end {
            Some(end) => end,
            None => run.supervise(capture.stream(&client)).await.unwrap_or_else(|_| End::overrun()),
        };
        let (conclusion, last) = capture.conclude(&end);
        run.settle(conclusion.into_ending()).await;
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
    run: Run,
    head: Parts,
    mut capture: Capture<B>,
) -> Result<Response<Body<B>>, Rejection> {
    let engine = Arc::clone(run.engine());
    let end = run.supervise(poll_fn(|cx| capture.poll_ahead(cx))).await;
    let (conclusion, rest) = match end.unwrap_or_else(|_| Some(End::overrun())) {
        Some(end @ End::Complete(_)) => {
            let (conclusion, data) = capture.conclude(&end);
            (conclusion, Ok(Body::buffered(data, end.into_trailers())))
        }
        Some(End::Broken(error)) => {
            drop(capture);
            run.roll_back(Ending::Failed).await;
            return Err(Rejection::unavailable(error));
        }
        None => match capture.conclude_early(&head) {
            Some(conclusion) => (conclusion, Err(capture)),
            None => {
                drop(capture);
                run.roll_back(Ending::Failed).await;
                let cure = "a transactional gRPC stream must fit in `max_response_body`: raise it";
                return Err(Rejection::misconfigured(cure));
            }
        },
    };
    if conclusion.ruling == Ruling::TookEffect {
        run.commit(conclusion.answer).await.map_err(Rejection::unavailable)?;
    } else {
        run.roll_back(conclusion.into_ending()).await;
    }

    let body = rest.unwrap_or_else(|mut capture| {
        let (client, body) = capture.pipe();
        let max_run = engine.terms.limits.max_run;
        engine.shared.tasks.spawn(async move {
            let end =
                timeout(max_run, capture.stream(&client)).await.unwrap_or_else(|_| End::overrun());
            client.finish(capture.conclude(&end).1, end);
        });
        Body::streamed(body)
    });
    Ok(Response::from_parts(head, body))
}
