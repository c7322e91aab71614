//! Which attempts are worth repeating, and when.

use std::num::IntErrorKind;
use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, Method, Request, Response, StatusCode};
use tokio::time::{Instant, Sleep, sleep};
use tower::retry::Policy;

use crate::request::key::DEFAULT_HEADER;
use crate::{Rejection, RejectionKind};

/// The refusals that pass by themselves, and soon.
const TRANSIENT: [RejectionKind; 3] =
    [RejectionKind::InFlight, RejectionKind::Busy, RejectionKind::StoreUnavailable];

/// Twice the server's default lease and grace. The count only bounds a very short backoff.
const DEFAULT_LIMITS: (u32, Duration) = (100, Duration::from_mins(2));

/// A policy for [`tower::retry`] that repeats a request only where that is safe and can help.
///
/// It retries any error of the inner service, such as a broken connection, and the refusals
/// `in-flight`, `busy` and `store-unavailable`, and `in-doubt` where that has a `Retry-After`. It
/// never retries another refusal, or an unsafe request that has no key.
///
/// By default it goes on for two minutes or 100 retries, which outlasts the recovery from a
/// server's crash. Then the caller gets the last attempt's result.
///
/// The request's body must be `Clone`. Only the response's head is judged: to retry a body that
/// breaks off, read it in a service inside the retries.
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryPolicy {
    pub(super) key_header: HeaderName,
    statuses: Vec<StatusCode>,
    max_retries: Option<u32>,
    deadline: Option<Duration>,
    max_backoff: Duration,
    max_retry_after: Duration,
    // The policy is cloned for each request, so these three follow that request's attempts.
    backoff: Duration,
    retries: u32,
    began: Option<Instant>,
}

impl RetryPolicy {
    /// Starts with the default settings.
    pub fn new() -> Self {
        Self {
            key_header: DEFAULT_HEADER,
            statuses: Vec::new(),
            max_retries: None,
            deadline: None,
            backoff: Duration::from_millis(100),
            max_backoff: Duration::from_secs(5),
            max_retry_after: Duration::from_secs(10),
            retries: 0,
            began: None,
        }
    }

    /// The header that carries the key. The default is `Idempotency-Key`.
    pub fn key_header(mut self, name: HeaderName) -> Self {
        self.key_header = name;
        self
    }

    /// How many attempts may follow the first. It replaces the default limits.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.max_retries = Some(retries);
        self
    }

    /// How long after the first attempt began another may begin. It replaces the default limits,
    /// and with `max_retries` the first to be reached counts.
    ///
    /// Keep it well above the server's `lease` and `grace` together. It does not cut an attempt
    /// short, so give each one a timeout.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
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

    /// Notes an attempt that is about to be sent, and says whether another could follow it.
    pub(super) fn begin(&mut self, method: &Method, headers: &HeaderMap) -> bool {
        if self.retries == 0 {
            self.began = Some(Instant::now());
        }
        self.may_repeat(method, headers)
    }

    fn may_repeat(&self, method: &Method, headers: &HeaderMap) -> bool {
        let is_harmless = method.is_safe() || headers.contains_key(&self.key_header);
        is_harmless && self.retries < self.limits().0
    }

    /// The pause before the next attempt, if there is to be one. `response` is `None` for an error.
    pub(super) fn pause(&mut self, response: Option<(StatusCode, &HeaderMap)>) -> Option<Duration> {
        let asked = match response {
            Some((status, headers)) if !self.is_transient(status, headers) => return None,
            Some((_, headers)) => retry_after(headers).unwrap_or_default(),
            None => Duration::ZERO,
        };
        // Added to what the server asks, or clients that it refused together would return together.
        let jittered = rand::random_range(self.backoff / 2..=self.backoff);
        let pause = asked.min(self.max_retry_after).saturating_add(jittered);
        self.backoff = self.backoff.saturating_mul(2).min(self.max_backoff);
        self.retries += 1;
        let elapsed = self.began.get_or_insert_with(Instant::now).elapsed();
        (elapsed.saturating_add(pause) <= self.limits().1).then_some(pause)
    }

    /// The most retries, and the deadline. A stated limit is not cut short by a default one.
    fn limits(&self) -> (u32, Duration) {
        match (self.max_retries, self.deadline) {
            (None, None) => DEFAULT_LIMITS,
            (retries, deadline) => (retries.unwrap_or(u32::MAX), deadline.unwrap_or(Duration::MAX)),
        }
    }

    fn is_transient(&self, status: StatusCode, headers: &HeaderMap) -> bool {
        match headers.get(Rejection::CODE_HEADER) {
            // The server asks for a retry where it may yet find out what happened.
            Some(code) if code == RejectionKind::InDoubt.code() => {
                headers.contains_key(RETRY_AFTER)
            }
            Some(code) => TRANSIENT.iter().any(|kind| code == kind.code()),
            None => self.statuses.contains(&status),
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
        if !self.may_repeat(request.method(), request.headers()) {
            return None;
        }
        let response = result.as_ref().ok();
        self.pause(response.map(|response| (response.status(), response.headers()))).map(sleep)
    }

    fn clone_request(&mut self, request: &Request<In>) -> Option<Request<In>> {
        self.begin(request.method(), request.headers()).then(|| request.clone())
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
