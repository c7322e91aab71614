//! The write that drops the answer of a done record.
