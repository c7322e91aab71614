//! Sealing what is stored.
