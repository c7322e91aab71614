//! Dropping a stored response.
