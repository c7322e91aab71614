//! Decides whether to retry a request, and how long to wait first.

use std::num::IntErrorKind;
use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, Method, Request, Response, StatusCode};
use tokio::time::{Instant, Sleep, sleep};
use tower::retry::Policy;

use crate::request::key::HEADERS;
use crate::{Rejection, RejectionKind};

/// The refusals whose cause usually goes away within seconds.
const TRANSIENT: [RejectionKind; 3] =
    [RejectionKind::InFlight, RejectionKind::Busy, RejectionKind::StoreUnavailable];

/// The time is twice the server's default lease plus grace. The count matters only when the backoff
/// is very short.
const DEFAULT_LIMITS: (u32, Duration) = (100, Duration::from_mins(2));

/// A policy for [`tower::retry`] that sends a request again only when that is safe and may help.
///
/// A request that can change something, such as a POST, is retried only if it has an idempotency
/// key. The policy retries after:
///
/// - any error from the inner service, such as a broken connection or a timeout;
/// - the refusals `in-flight`, `busy` and `store-unavailable`;
/// - the refusal `in-doubt`, if it has a `Retry-After` header.
///
/// Every other response goes to the caller, including a handler's own 503. The policy cannot tell
/// one error from another, so put layers whose errors are permanent outside the retries.
///
/// By default the policy stops after two minutes or 100 retries, which gives a server time to
/// recover from a crash. The caller then gets the result of the last attempt. An earlier attempt
/// may still have taken effect.
///
/// The request's body must be `Clone`. The policy sees only the status and headers of a response.
/// To retry when a response's body is cut short, read the body in a service inside the retries.
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryPolicy {
    pub(super) key_header: Option<HeaderName>,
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
    /// Creates a policy with the default settings.
    pub fn new() -> Self {
        Self {
            key_header: None,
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

    /// Looks for the idempotency key in this header. The default is `Idempotency-Key`.
    pub fn key_header(mut self, name: HeaderName) -> Self {
        self.key_header = Some(name);
        self
    }

    /// Sets how many retries may follow the first attempt. This replaces both default limits.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.max_retries = Some(retries);
        self
    }

    /// Sets how long to keep retrying, counted from the start of the first attempt. This replaces
    /// both default limits. If you also set `max_retries`, the policy stops at whichever limit it
    /// reaches first.
    ///
    /// Keep the deadline well above the sum of the server's `lease` and `grace`. The deadline does
    /// not cancel an attempt that has started, so give each attempt its own timeout.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Sets the pause between attempts. It starts at `first` and doubles until it reaches `max`.
    /// The defaults are 100 ms and 5 s. Each pause is shortened at random by up to half.
    pub fn backoff(mut self, first: Duration, max: Duration) -> Self {
        self.backoff = first.min(max);
        self.max_backoff = max;
        self
    }

    /// Limits how much a response's `Retry-After` adds to the pause. The default is 10 s.
    pub fn max_retry_after(mut self, max: Duration) -> Self {
        self.max_retry_after = max;
        self
    }

    /// Also retries responses with this status. Call it once for each status.
    ///
    /// Use it for 502, 503 and 504 if a gateway reports a lost connection that way. It does not
    /// apply to refusals, which are retried according to their code.
    pub fn retry_status(mut self, status: StatusCode) -> Self {
        self.statuses.push(status);
        self
    }

    /// Starts the clock at the first attempt. Returns whether a retry could follow this attempt.
    pub(super) fn begin(&mut self, method: &Method, headers: &HeaderMap) -> bool {
        if self.retries == 0 {
            self.began = Some(Instant::now());
        }
        self.may_repeat(method, headers)
    }

    fn may_repeat(&self, method: &Method, headers: &HeaderMap) -> bool {
        let has_key = headers.contains_key(self.key_header.as_ref().unwrap_or(&HEADERS[0]));
        let is_harmless = method.is_safe() || has_key;
        is_harmless && self.retries < self.limits().0
    }

    /// The pause before the next attempt, if there is to be one. `response` is `None` for an error.
    pub(super) fn pause(&mut self, response: Option<(StatusCode, &HeaderMap)>) -> Option<Duration> {
        let asked = match response {
            Some((status, headers)) if !self.is_transient(status, headers) => return None,
            Some((_, headers)) => retry_after(headers).unwrap_or_default(),
            None => Duration::ZERO,
        };
        // The jitter is added to `Retry-After`, so that clients refused together do not retry together.
        let jittered = rand::random_range(self.backoff / 2..=self.backoff);
        let pause = asked.min(self.max_retry_after).saturating_add(jittered);
        self.backoff = self.backoff.saturating_mul(2).min(self.max_backoff);
        self.retries += 1;
        let elapsed = self.began.get_or_insert_with(Instant::now).elapsed();
        (elapsed.saturating_add(pause) <= self.limits().1).then_some(pause)
    }

    /// The retry limit and the deadline. Setting either one turns both defaults off.
    fn limits(&self) -> (u32, Duration) {
        match (self.max_retries, self.deadline) {
            (None, None) => DEFAULT_LIMITS,
            (retries, deadline) => (retries.unwrap_or(u32::MAX), deadline.unwrap_or(Duration::MAX)),
        }
    }

    fn is_transient(&self, status: StatusCode, headers: &HeaderMap) -> bool {
        match headers.get(Rejection::CODE_HEADER) {
            // The server sends `Retry-After` only while it may still find out what happened.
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
