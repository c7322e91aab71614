//! What a driver's error says about a write.

use super::table::Table;
use crate::store::{StoreError, StoreErrorKind};

/// The meaning of an error. All but `Unknown` say that the statement changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// A deadlock, a lock timeout or a serialization failure, which a retry can get past.
    Conflict,
    /// The transaction was rolled back or aborted before this statement.
    TransactionGone,
    MissingTable,
    MissingRight,
    /// The server takes no writes, as after a failover has demoted it.
    ReadOnly,
    Full,
    Rejected,
    Unknown,
}

pub(super) const TRANSACTION_GONE: &str = "the database rolled the transaction back, and the \
    handler went on: it must return the error of a deadlock or a failed statement, and on \
    PostgreSQL it must not `RESET ALL`";

impl Fault {
    /// The error of a statement that was sent to the database called `name`.
    pub(super) fn error(self, name: &str, table: &Table, source: sqlx::Error) -> StoreError {
        use StoreErrorKind::{Full, Refused, Uncertain};
        let (kind, message) = match self {
            Self::Conflict => (Refused, format!("{name} met a conflict with another transaction")),
            Self::TransactionGone => (Refused, TRANSACTION_GONE.to_owned()),
            Self::MissingTable => {
                let cure = "call the store's `migrate()` at start-up, or apply its `schema()`";
                (Refused, format!("{name} has no table `{table}`: {cure}"))
            }
            Self::MissingRight => {
                (Refused, format!("the {name} user lacks a right: {}", grant(table)))
            }
            Self::ReadOnly => {
                (Refused, format!("{name} is read-only: point the pool at one that takes writes"))
            }
            Self::Full => (Full, format!("{name} has no room for the record")),
            Self::Rejected => (Refused, format!("{name} turned the statement down")),
            Self::Unknown => (Uncertain, format!("a call to {name} failed")),
        };
        StoreError::with_source(kind, message, source)
    }
}

/// The cure for a missing right.
pub(super) fn grant(table: &Table) -> String {
    format!("run `GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO` this user")
}
