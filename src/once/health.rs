//! The readiness check.
