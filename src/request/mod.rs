//! What makes two requests the same.

pub(crate) mod payload;
