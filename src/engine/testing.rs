//! Runs in a chosen state, for a user's own tests.
