//! What a driver's error says about a write.

use super::table::TableName;
use crate::store::{StoreError, StoreErrorKind};

/// The meaning of an error. All but `Unknown` say that the statement changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// A deadlock, a lock timeout or a serialization failure, which a retry can get past.
    Conflict,
    /// The transaction was rolled back or aborted before this statement.
    TransactionGone,
    MissingTable,
    MissingPrivilege,
    /// The server takes no writes, as after a failover has demoted it.
    ReadOnly,
    Full,
    Rejected,
    Unknown,
}

pub(super) const TRANSACTION_GONE: &str = "the database rolled the transaction back, and the \
    handler continued: it must return the error of a deadlock or a failed statement, and on \
    PostgreSQL it must not `RESET ALL`";

impl Fault {
    /// The error of a statement that was sent to the database called `name`.
    pub(super) fn error(self, name: &str, table: &TableName, source: sqlx::Error) -> StoreError {
        use StoreErrorKind::{Full, Refused, Uncertain};
        let (kind, message) = match self {
            Self::Conflict => (Refused, format!("{name} met a conflict with another transaction")),
            Self::TransactionGone => (Refused, TRANSACTION_GONE.to_owned()),
            Self::MissingTable => {
                let fix = "call the store's `migrate()` at start-up, or apply its `schema()`";
                (Refused, format!("{name} has no table `{table}`: {fix}"))
            }
            Self::MissingPrivilege => {
                (Refused, format!("the {name} user lacks a privilege: {}", grant(table)))
            }
            Self::ReadOnly => {
                (Refused, format!("{name} is read-only: point the pool at the primary"))
            }
            Self::Full => (Full, format!("{name} has no room for the record")),
            Self::Rejected => (Refused, format!("{name} rejected the statement")),
            Self::Unknown => (Uncertain, format!("a call to {name} failed")),
        };
        StoreError::with_source(kind, message, source)
    }
}

/// The fix for a missing privilege.
pub(super) fn grant(table: &TableName) -> String {
    format!("grant this user SELECT, INSERT, UPDATE and DELETE on `{table}`")
}
