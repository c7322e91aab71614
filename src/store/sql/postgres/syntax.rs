//! What PostgreSQL's short statements and its transactions share.

/// `now()` would stay at the start of the transaction.
pub(super) const NOW: &str = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint";

pub(super) fn literal(hex: &str) -> String {
    format!(r"E'\\x{hex}'::bytea")
}

pub(super) fn has_code(error: &sqlx::Error, wanted: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == wanted)
}
