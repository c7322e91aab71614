//! Dropping the answer of a done record.
