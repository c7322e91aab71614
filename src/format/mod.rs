//! The bytes of a stored value, which every later release must read. See `docs/stored-format.md`.
//!
//! A value is a [`Record`], followed by the [`Notes`] of an unsettled record, the [`Preface`] and
//! answer of a done one, or what a free one [`Remembers`].

mod notes;
mod record;

pub(crate) use self::notes::{
    Description, Lookups, Notes, StepRecord, StepState, Supplement, Unsettled,
};
pub(crate) use self::record::{Origin, Owner, Preface, Record, Remembers, State, Submit, Tag};
