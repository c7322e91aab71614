//! What a client hears when it only asks about its submit.

use std::time::Duration;

use super::meet::{Found, Next, Reason, Verdict, Wish, meet, until_next_lookup};
use crate::engine::terms::Terms;

pub(crate) enum Observation {
    /// The submit is unknown, or has had no effect.
    Nothing,
    /// Find out whether a transaction holds the row, and ask again.
    NeedsProbe,
    Verdict(Verdict),
}

/// As [`meet`], for a record that has been read. Where a retry would claim a doubt, this says that
/// the request must be sent again.
pub(crate) fn observe(terms: &Terms, wish: Wish, found: &Found) -> Observation {
    let prior = match meet(terms, wish, Some(found)) {
        Next::Claim(Some(prior)) => prior,
        Next::Claim(None) => return Observation::Nothing,
        Next::Refuse(verdict) => return Observation::Verdict(verdict),
        Next::Probe | Next::Read => return Observation::NeedsProbe,
    };
    let notes = prior.doubt.as_ref().and_then(|doubt| doubt.notes.as_ref());
    let last_lookup = match prior.reason {
        Reason::Free { .. } => return Observation::Nothing,
        Reason::Lookup { idle, .. } => notes.map(|notes| until_next_lookup(notes, idle)),
        Reason::Rerun | Reason::Resume { .. } => None,
    };
    Observation::Verdict(match last_lookup {
        // Once the grace is over, `in-flight` would have the client wait for a run that is gone.
        Some(Verdict::InGrace(left)) if !left.is_zero() => Verdict::InGrace(left),
        _ => Verdict::InDoubt(Some(Duration::ZERO)),
    })
}
