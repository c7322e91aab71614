//! What a store is asked to write, and what it answers.

use std::fmt;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;

use super::StoreError;
use crate::RecordId;

/// The result of a [`Store`](super::Store) call, to be awaited.
pub type StoreFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, StoreError>> + Send + 'a>>;

/// A value to be written to a record.
#[derive(Clone)]
#[non_exhaustive]
pub struct Write {
    /// The record.
    pub id: RecordId,
    /// Its new value.
    pub value: Bytes,
    /// How long the value lives: whole milliseconds, up to 2,000 years. Never zero in an insert.
    pub ttl: Duration,
    /// Whether the write starts new work, which runs if it succeeds.
    ///
    /// A claim is the write to make durable, and the first to refuse when room is short. The
    /// other writes record work that has already begun. A step's opening and the end of a run with
    /// steps count as claims, since they must be as durable.
    pub is_claim: bool,
    pub(crate) role: Role,
    /// The value may be cut to this length when room is short, which drops a stored response.
    pub(crate) brief: usize,
    /// The record may keep the expiry that it has, if that is later by no more than this.
    #[cfg_attr(
        not(any(feature = "mysql", feature = "postgres", feature = "sqlite")),
        expect(dead_code)
    )]
    pub(crate) slack: Duration,
}

/// What depends on a write, which says how durable it must be and when to refuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A run starts if it lands. It is durable, and the first to refuse when room is short.
    Claim,
    /// A transactional run's claim. A crash of the store may lose it, since the commit checks the
    /// owner.
    ProvisionalClaim,
    /// A step's opening, or the end of a run with steps. It is as durable as a claim.
    Checkpoint,
    /// A lease's renewal. A primary that is cut off must not confirm it.
    Renewal,
    /// Any other record of work that has begun.
    Routine,
}

impl Write {
    /// A write that starts new work.
    pub fn claim(id: RecordId, value: Bytes, ttl: Duration) -> Self {
        Self::new(id, value, ttl).with_role(Role::Claim)
    }

    /// A write that is not a claim. `ttl` is rounded up to whole milliseconds.
    pub fn new(id: RecordId, value: Bytes, ttl: Duration) -> Self {
        let ttl = Duration::from_millis(millis(ttl));
        let (brief, slack) = (value.len(), Duration::ZERO);
        Self { id, value, ttl, is_claim: false, role: Role::Routine, brief, slack }
    }

    pub(crate) fn with_role(self, role: Role) -> Self {
        Self { role, is_claim: !matches!(role, Role::Renewal | Role::Routine), ..self }
    }

    /// For a value whose age nobody works out from its expiry.
    pub(crate) fn with_slack(self) -> Self {
        Self { slack: self.ttl / 1000, ..self }
    }

    /// Whether it is refused first when room is short.
    pub(crate) fn starts_run(&self) -> bool {
        matches!(self.role, Role::Claim | Role::ProvisionalClaim)
    }

    /// Whether replicas must confirm it, where the store asks them to.
    pub(crate) fn is_durable(&self) -> bool {
        self.role != Role::Routine
    }

    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub(crate) fn is_provisional(&self) -> bool {
        self.role == Role::ProvisionalClaim
    }
}

impl fmt::Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Write")
            .field("id", &self.id)
            .field("ttl", &self.ttl)
            .field("is_claim", &self.is_claim)
            .finish_non_exhaustive()
    }
}

/// How an insert or a swap ended.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Written {
    /// The value was written.
    Applied,
    /// Nothing was written, and the record holds this.
    Found(Bytes),
    /// Nothing was written, because a swap found no record.
    Absent,
}

// Values hold responses, so only their lengths are shown.
impl fmt::Debug for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Applied => f.write_str("Applied"),
            Self::Found(value) => write!(f, "Found({} bytes)", value.len()),
            Self::Absent => f.write_str("Absent"),
        }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Entry({} bytes, {:?} left)", self.value.len(), self.ttl)
    }
}

/// A live record.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its value.
    pub value: Bytes,
    /// The time that it has left, by the store's clock.
    pub ttl: Duration,
}

impl Entry {
    /// A record that holds `value` for another `ttl`.
    pub fn new(value: Bytes, ttl: Duration) -> Self {
        Self { value, ttl }
    }
}

/// Rounds up, so that a short time never becomes the zero that deletes.
pub(crate) fn millis(duration: Duration) -> u64 {
    let fraction = u64::from(duration.subsec_nanos().div_ceil(1_000_000));
    duration.as_secs().saturating_mul(1000).saturating_add(fraction)
}
