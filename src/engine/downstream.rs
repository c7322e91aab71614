//! The ids that a submit gives to other services. They are the same on every retry.

use super::terms::Kind;
use crate::RecordId;
use crate::digest::{self, Digest};
use crate::format::{Notes, Submit};

#[derive(Clone, Copy)]
pub(crate) struct Downstream {
    record_id: RecordId,
    /// What the retries of the submit share.
    shared: Digest,
}

impl Downstream {
    pub(super) fn new(record_id: RecordId, kind: Kind, submit: Submit) -> Self {
        let mut shared = Digest::default();
        match (kind, submit.payload) {
            // With the payload in it, a deploy from `run` to `run_with` would change a job's id.
            (Kind::Job, _) | (Kind::Key | Kind::Token, None) => {}
            (Kind::Key | Kind::Token | Kind::Lock, Some(payload)) => shared = payload,
            // With no key, only its series tells a retry from a later repeat.
            (Kind::Content | Kind::Lock, _) => {
                shared[..submit.series.len()].copy_from_slice(&submit.series);
            }
        }
        Self { record_id, shared }
    }

    /// The ids that the run which left these notes has used.
    pub(crate) fn of_doubt(record_id: RecordId, submit: Option<Submit>, notes: &Notes<'_>) -> Self {
        let kind = match notes {
            Notes { by_content: true, .. } => Kind::Content,
            _ if notes.description.is_job() => Kind::Job,
            _ => Kind::Key,
        };
        let unreadable = Self { record_id, shared: Digest::default() };
        submit.map_or(unreadable, |submit| Self::new(record_id, kind, submit))
    }

    pub(crate) fn id(&self) -> String {
        let fields = [b"downstream", &self.record_id.as_bytes()[..], &self.shared];
        hex::encode(&digest::of_fields(fields)[..16])
    }

    pub(crate) fn of_step(&self, name: &str) -> String {
        let fields = [b"step", &self.record_id.as_bytes()[..], &self.shared, name.as_bytes()];
        hex::encode(&digest::of_fields(fields)[..16])
    }
}
