//! What the tests of old data and of old instances share. None of it names either crate, but for
//! `app.rs`, which is compiled once for each under the name `super::once`.

pub mod cases;
pub mod handler;
pub mod instance;
pub mod place;
pub mod snapshot;
pub mod submit;
