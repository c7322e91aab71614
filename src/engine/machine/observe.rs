//! What a client hears when it only asks about its submit.

use std::time::Duration;

use super::meet::{Found, Next, Reason, Verdict, Wish, meet, until_next_lookup};
use crate::engine::terms::Terms;

/// As [`meet`], for a record that has been read and probed. `None` if the submit has had no effect.
/// Where a retry would claim a doubt, this says that the request must be sent again.
pub(crate) fn observe(terms: &Terms, wish: Wish, found: &Found) -> Option<Verdict> {
    let prior = match meet(terms, wish, Some(found)) {
        Next::Claim(prior) => prior?,
        Next::Refuse(verdict) => return Some(verdict),
        Next::Probe | Next::Read => return Some(Verdict::Running),
    };
    let notes = prior.doubt.as_ref().and_then(|doubt| doubt.notes.as_ref());
    let last_lookup = match prior.reason {
        Reason::Free { .. } => return None,
        Reason::Lookup { idle, .. } => notes.map(|notes| until_next_lookup(notes, idle)),
        Reason::Rerun | Reason::Resume { .. } => None,
    };
    Some(match last_lookup {
        // Once the grace is over, `in-flight` would have the client wait for a run that is gone.
        Some(Verdict::InGrace(left)) if !left.is_zero() => Verdict::InGrace(left),
        _ => Verdict::InDoubt(Some(Duration::ZERO)),
    })
}
