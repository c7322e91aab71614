//! What MySQL's short statements and its transactions share.

use sqlx::error::DatabaseError;
use sqlx::mysql::MySqlDatabaseError;

/// Unlike `UNIX_TIMESTAMP(NOW())`, this does not depend on the session's time zone.
pub(super) const NOW: &str =
    "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)";
/// The error of an overflow, with which a statement here reports that a check has failed.
pub(super) const OUT_OF_RANGE: u16 = 1690;

pub(super) fn literal(hex: &str) -> String {
    format!("x'{hex}'")
}

pub(super) fn number(error: &dyn DatabaseError) -> Option<u16> {
    error.try_downcast_ref().map(MySqlDatabaseError::number)
}

pub(super) fn has_number(error: &sqlx::Error, wanted: u16) -> bool {
    error.as_database_error().and_then(number) == Some(wanted)
}
