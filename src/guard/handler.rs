//! The inner service, from its readiness to its call.

use std::future::poll_fn;

use tower_service::Service;

pub(crate) struct Handler<S> {
    service: S,
    has_waited: bool,
}

impl<S: Clone> Handler<S> {
    /// Readiness belongs to the instance that was polled, so takes that and leaves a clone.
    pub(crate) fn take(ready: &mut S) -> Self {
        let clone = ready.clone();
        Self { service: std::mem::replace(ready, clone), has_waited: false }
    }

    /// Gives back what an inner limiter has reserved, so that waiting duplicates starve nobody.
    pub(crate) fn before_waiting(&mut self) {
        if !std::mem::replace(&mut self.has_waited, true) {
            self.service = self.service.clone();
        }
    }
}

impl<S> Handler<S> {
    pub(super) fn has_waited(&self) -> bool {
        self.has_waited
    }

    pub(super) async fn ready<R>(&mut self) -> Result<(), S::Error>
    where
        S: Service<R>,
    {
        poll_fn(|cx| self.service.poll_ready(cx)).await
    }

    /// Lets go of the service as soon as it has been called.
    pub(crate) fn call<R>(mut self, request: R) -> S::Future
    where
        S: Service<R>,
    {
        self.service.call(request)
    }
}
