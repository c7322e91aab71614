//! The layers' response future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::Response;
use pin_project_lite::pin_project;

use super::refusal::Refuser;
use crate::Body;
use crate::engine::{Caller, Detachable, Shared};

pin_project! {
    /// The response future of both layers, around the inner service's future `F`, response body
    /// `B` and error `E`.
    ///
    /// If it is dropped after the claim has been sent to the store, the handler keeps running in a
    /// background task.
    pub struct ResponseFuture<F, B, E> where B: 'static, E: 'static {
        #[pin]
        kind: FutureKind<F, B, E>,
    }
}

pin_project! {
    #[project = FutureKindProjection]
    enum FutureKind<F, B, E> where B: 'static, E: 'static {
        Untouched { #[pin] future: F, refuser: Refuser },
        Guarded { work: Detachable<Result<Response<Body<B>>, E>> },
    }
}

impl<F, B, E> ResponseFuture<F, B, E> {
    pub(crate) fn untouched(future: F, refuser: Refuser) -> Self {
        Self { kind: FutureKind::Untouched { future, refuser } }
    }

    pub(crate) fn guarded<W>(
        layer: &'static str,
        shared: &Arc<Shared>,
        work: impl FnOnce(Arc<Caller>) -> W,
    ) -> Self
    where
        W: Future<Output = Result<Response<Body<B>>, E>> + Send + 'static,
    {
        Self { kind: FutureKind::Guarded { work: Detachable::new(layer, &shared.tasks, work) } }
    }
}

impl<F, B, E> Future for ResponseFuture<F, B, E>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<Body<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().kind.project() {
            FutureKindProjection::Untouched { future, refuser } => {
                future.poll(cx).map_ok(|response| refuser.review(response.map(Body::untouched)))
            }
            FutureKindProjection::Guarded { work } => Pin::new(work).poll(cx),
        }
    }
}

impl<F, B, E> fmt::Debug for ResponseFuture<F, B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
