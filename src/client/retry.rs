//! Which attempts are worth repeating, and when.

use std::num::IntErrorKind;
use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode};
use tokio::time::{Sleep, sleep};
use tower::retry::Policy;

use crate::request::key::DEFAULT_HEADER;
use crate::{Rejection, RejectionKind};

/// The refusals that pass by themselves, and soon.
const TRANSIENT: [RejectionKind; 3] =
    [RejectionKind::InFlight, RejectionKind::Busy, RejectionKind::StoreUnavailable];

/// A policy for [`tower::retry`] that repeats a request only where that is safe and can help.
///
/// It retries any error of the inner service, such as a broken connection, and the refusals
/// `in-flight`, `busy` and `store-unavailable`. It never retries another refusal, or an unsafe
/// request that has no key. When the retries run out, the caller gets the last attempt's result.
///
/// The request's body must be `Clone`. Only the response's head is judged: to retry a body that
/// breaks off, read it in a service inside the retries.
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryPolicy {
    key_header: HeaderName,
    statuses: Vec<StatusCode>,
    // Tower clones the policy for each request, so these two count that request's attempts.
    retries_left: u32,
    backoff: Duration,
    max_backoff: Duration,
    max_retry_after: Duration,
}

impl RetryPolicy {
    /// Starts with the default settings.
    pub fn new() -> Self {
        Self {
            key_header: DEFAULT_HEADER,
            statuses: Vec::new(),
            retries_left: 8,
            backoff: Duration::from_millis(100),
            max_backoff: Duration::from_secs(5),
            max_retry_after: Duration::from_secs(10),
        }
    }

    /// The header that carries the key. The default is `Idempotency-Key`.
    pub fn key_header(mut self, name: HeaderName) -> Self {
        self.key_header = name;
        self
    }

    /// How many attempts may follow the first. The default is 8.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.retries_left = retries;
        self
    }

    /// The pause doubles from `first` up to `max`, and a random part of up to half is taken off
    /// each. The defaults are 100 ms and 5 s.
    pub fn backoff(mut self, first: Duration, max: Duration) -> Self {
        self.backoff = first.min(max);
        self.max_backoff = max;
        self
    }

    /// The most that a response's `Retry-After` adds to the pause. The default is 10 s.
    pub fn max_retry_after(mut self, max: Duration) -> Self {
        self.max_retry_after = max;
        self
    }

    /// Also retries responses with this status that are not refusals, such as the 502 and 504 by
    /// which a gateway reports a broken connection. Call it once for each status.
    pub fn retry_status(mut self, status: StatusCode) -> Self {
        self.statuses.push(status);
        self
    }

    fn may_repeat<B>(&self, request: &Request<B>) -> bool {
        let is_harmless =
            request.method().is_safe() || request.headers().contains_key(&self.key_header);
        is_harmless && self.retries_left > 0
    }

    fn is_transient<B>(&self, response: &Response<B>) -> bool {
        match response.headers().get(Rejection::CODE_HEADER) {
            Some(code) => TRANSIENT.iter().any(|kind| code == kind.code()),
            None => self.statuses.contains(&response.status()),
        }
    }
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self::new()
    }
}

impl<In: Clone, Out, E> Policy<Request<In>, Response<Out>, E> for RetryPolicy {
    type Future = Sleep;

    fn retry(
        &mut self,
        request: &mut Request<In>,
        result: &mut Result<Response<Out>, E>,
    ) -> Option<Sleep> {
        let asked = match result {
            _ if !self.may_repeat(request) => return None,
            Ok(response) if !self.is_transient(response) => return None,
            Ok(response) => retry_after(response.headers()).unwrap_or_default(),
            Err(_) => Duration::ZERO,
        };
        // Added to what the server asks, or clients that it refused together would return together.
        let jittered = rand::random_range(self.backoff / 2..=self.backoff);
        self.backoff = self.backoff.saturating_mul(2).min(self.max_backoff);
        self.retries_left -= 1;
        Some(sleep(asked.min(self.max_retry_after).saturating_add(jittered)))
    }

    fn clone_request(&mut self, request: &Request<In>) -> Option<Request<In>> {
        self.may_repeat(request).then(|| request.clone())
    }
}

/// `Retry-After` is a number of seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim_ascii();
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => Some(Duration::MAX),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
    }
}
