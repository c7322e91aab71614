//! What a handler can say of its run.

/// How a run ended, and so what its duplicates get.
///
/// By default the status decides. A handler that knows better puts an `Outcome` in the response's
/// extensions; with axum it is a response part, as in `(Outcome::Failed, response)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Duplicates get this response. By default any status below 400 and, for a request with a
    /// key, the final refusals 402, 409, 410 and 422.
    Done,
    /// It had no effect, so the next duplicate runs. By default this is 501, and any other 4xx
    /// except 408 and 499. After [`effect_begins`](crate::Attempt::effect_begins), a run counts as
    /// failed only if the handler states this outcome.
    Failed,
    /// It may have taken effect. By default 408, 499 and any other 5xx, 503 included, since they
    /// can follow a payment that went through.
    Unknown,
}
