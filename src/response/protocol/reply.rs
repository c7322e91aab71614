//! What the body of a 2xx response says of its request.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    Succeeded,
    /// The server turned the request down before any of it ran.
    NotRun,
    /// There is an error, which may have followed an effect.
    Failed,
    /// As `Failed`, and it also tells the client that another part has succeeded.
    PartlyFailed,
    /// The client may be able to read it all the same, and find a success there.
    Unreadable,
    /// A stream ended with an error, whose code has this number in gRPC.
    StreamError {
        code: u8,
        had_message: bool,
    },
}

impl Reply {
    /// Parses a JSON body that holds one `T` or a batch of them.
    pub(super) fn of_json<'a, T: Deserialize<'a>>(
        body: &'a [u8],
        judge: impl Fn(&T) -> Self,
    ) -> Option<Self> {
        if !is_batch(body) {
            return serde_json::from_slice(body).ok().map(|one| judge(&one));
        }
        let batch: Vec<T> = serde_json::from_slice(body).ok()?;
        batch.iter().map(judge).reduce(Self::and)
    }

    fn and(self, other: Self) -> Self {
        let has_success = |reply| matches!(reply, Self::Succeeded | Self::PartlyFailed);
        match self {
            _ if self == other => self,
            _ if has_success(self) || has_success(other) => Self::PartlyFailed,
            _ => Self::Failed,
        }
    }
}

pub(super) fn is_batch(body: &[u8]) -> bool {
    body.trim_ascii_start().starts_with(b"[")
}

/// Tells a member that is `null` from one that is absent, which `Option` alone does not.
pub(super) fn present<'de, D, T>(member: D) -> Result<Option<T>, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Deserialize<'de>,
{
    T::deserialize(member).map(Some)
}
