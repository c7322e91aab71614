//! Keys and retries for `reqwest`.

use http::Extensions;
use reqwest_middleware::reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next};
use tokio::time::sleep;

use super::{KeyLayer, RetryPolicy};

/// A middleware for `reqwest-middleware` 0.5 that does the work of both [`KeyLayer`] and
/// [`RetryPolicy`]. Use it in place of `reqwest-retry`, not beside it.
///
/// Needs the feature `reqwest`.
///
/// A request whose body is a stream gets a key, but is sent once. Only a response's head is judged,
/// so an error in reading its body reaches the caller.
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
    /// Retries by `policy`, and puts the keys in its `key_header`.
    pub fn new(policy: RetryPolicy) -> Self {
        Self { keys: KeyLayer::new().key_header(policy.key_header.clone()), policy }
    }

    /// Puts the keys in double quotes, as [`KeyLayer::quoted`] does.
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
                // A bad URL or a loop of redirects would be the same every time.
                Err(error) if error.is_builder() || error.is_redirect() => None,
                Err(_) => policy.pause(None),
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
