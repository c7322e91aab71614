//! Helpers for a user's own tests. Needs the feature `testing`.
