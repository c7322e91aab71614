//! Idempotency keys and retries for `reqwest`.

use std::error::Error as StdError;
use std::io::{self, ErrorKind};
use std::iter::successors;

use http::Extensions;
use reqwest_middleware::reqwest::{self, Request, Response};
use reqwest_middleware::{Error, Middleware, Next};
use tokio::time::{error::Elapsed, sleep};

use super::key::KeyLayer;
use super::retry::RetryPolicy;

/// A middleware for `reqwest-middleware` 0.5 that does the work of both [`KeyLayer`] and
/// [`RetryPolicy`]. Use it instead of `reqwest-retry`. It needs the feature `reqwest`.
///
/// An error is retried only if a network failure or a timeout caused it. Any other error, such as a
/// bad URL or another middleware's failure to sign the request, goes to the caller at once.
///
/// A request whose body is a stream gets a key, but is sent only once. The middleware returns when
/// a response's headers arrive, so an error while you read the body is not retried.
///
/// ```
/// use std::time::Duration;
///
/// use reqwest_middleware::{ClientBuilder, reqwest};
/// use tower_once::client::{ReqwestMiddleware, RetryPolicy};
///
/// let each_attempt = reqwest::Client::builder().timeout(Duration::from_secs(10)).build()?;
/// let client =
///     ClientBuilder::new(each_attempt).with(ReqwestMiddleware::new(RetryPolicy::new())).build();
/// # Ok::<(), reqwest::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ReqwestMiddleware {
    keys: KeyLayer,
    policy: RetryPolicy,
}

impl ReqwestMiddleware {
    /// Creates a middleware that retries as `policy` says, and uses the policy's `key_header`.
    pub fn new(policy: RetryPolicy) -> Self {
        let mut keys = KeyLayer::new();
        keys.header = policy.key_header.clone();
        Self { keys, policy }
    }

    /// Puts each key in double quotes, as [`KeyLayer::quoted`] does.
    pub fn quoted(self) -> Self {
        Self { keys: self.keys.quoted(), ..self }
    }
}

#[async_trait::async_trait]
impl Middleware for ReqwestMiddleware {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        self.keys.add_key(&request.method().clone(), request.headers_mut());
        let mut policy = self.policy.clone();
        loop {
            let may_repeat = policy.begin(request.method(), request.headers());
            let spare = may_repeat.then(|| request.try_clone()).flatten();
            let result = next.clone().run(request, extensions).await;
            let pause = match &result {
                Ok(response) => policy.pause(Some((response.status(), response.headers()))),
                Err(error) if is_transient(error) => policy.pause(None),
                Err(_) => None,
            };
            let Some((spare, pause)) = spare.zip(pause) else {
                return result;
            };
            drop(result);
            sleep(pause).await;
            request = spare;
        }
    }
}

/// Another middleware may have wrapped a network error in its own, so every cause is examined.
fn is_transient(error: &Error) -> bool {
    let outermost: &(dyn StdError + 'static) = match error {
        Error::Reqwest(error) => error,
        Error::Middleware(error) => error.as_ref(),
    };
    successors(Some(outermost), |&cause| cause.source()).any(|cause| {
        // `source` skips the error that this type holds.
        cause.downcast_ref().is_some_and(is_transient) || is_network_failure(cause)
    })
}

fn is_network_failure(error: &(dyn StdError + 'static)) -> bool {
    use ErrorKind::*;
    if let Some(error) = error.downcast_ref::<reqwest::Error>() {
        error.is_request() || error.is_body() || error.is_timeout()
    } else if let Some(error) = error.downcast_ref::<io::Error>() {
        matches!(
            error.kind(),
            ConnectionRefused
                | ConnectionReset
                | ConnectionAborted
                | BrokenPipe
                | UnexpectedEof
                | TimedOut
        )
    } else {
        error.is::<Elapsed>()
    }
}
