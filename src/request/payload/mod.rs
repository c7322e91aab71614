//! Digests of what a request carries.
