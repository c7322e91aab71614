//! The table's name, which is the only setting that becomes SQL text.

use std::fmt;

const DEFAULT: &str = "tower_once";
/// Leaves room for the index's suffix within PostgreSQL's 63 bytes.
const MAX_LEN: usize = 48;

/// A name that means the same on every database, and needs no escaping inside quotes.
#[derive(Clone, Debug)]
pub(super) struct TableName(Box<str>);

impl TableName {
    pub(super) fn new(name: &str) -> Result<Self, TableNameError> {
        let is_valid = name.len() <= MAX_LEN
            && name.starts_with(|first: char| first.is_ascii_lowercase() || first == '_')
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
            && !name.starts_with("sqlite_")
            && !name.starts_with("pg_");
        if is_valid { Ok(Self(name.into())) } else { Err(TableNameError(name.into())) }
    }

    /// Rewrites a published schema for this name.
    pub(super) fn rename_in(&self, schema: &str) -> String {
        schema.replace(DEFAULT, &self.0)
    }
}

impl Default for TableName {
    fn default() -> Self {
        Self(DEFAULT.into())
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The text cannot name a SQL store's table.
///
/// Needs the feature `mysql`, `postgres` or `sqlite`.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "bad table name {0:?}: use 1 to {MAX_LEN} lower-case ASCII letters, digits and underscores, \
     not starting with a digit, `pg_` or `sqlite_`"
)]
pub struct TableNameError(Box<str>);
