//! A user that a scope has found, and the ids of that user's records.

use std::borrow::Cow;

use crate::engine::Kind;
use crate::{RecordId, digest};

pub(crate) struct User<'a> {
    /// Keeps cookie `42` apart from user `42`.
    pub(super) source: Cow<'a, str>,
    pub(super) id: Cow<'a, [u8]>,
    pub(super) breadth: Breadth,
}

/// Whom an id stands for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Breadth {
    Person,
    /// Everybody on one host. Paired with a person, it only says where that person is.
    Host,
    /// Everybody, or everybody of the tenant that it is paired with.
    Crowd,
}

impl<'a> User<'a> {
    /// The owner of a job, which has no request.
    pub(crate) fn of_job(scope: &'a str) -> Self {
        Self { source: "job".into(), id: scope.as_bytes().into(), breadth: Breadth::Person }
    }

    /// The user with this id, wherever it came from, as a lock identifies them.
    pub(crate) fn by_id(id: &'a [u8]) -> Self {
        Self { source: "id".into(), id: id.into(), breadth: Breadth::Person }
    }

    /// The id reads `first/second`. The lengths in the source keep any two pairs apart.
    pub(super) fn pair(label: &str, first: &Self, second: &Self) -> Self {
        let lengths = (first.id.len(), first.source.len());
        let source =
            format!("{label} {} {} {} {}", lengths.0, lengths.1, first.source, second.source);
        let breadth = [Breadth::Crowd, Breadth::Person]
            .into_iter()
            .find(|breadth| [first.breadth, second.breadth].contains(breadth))
            .unwrap_or(Breadth::Host);
        Self { source: source.into(), id: [&*first.id, &*second.id].join(&b'/').into(), breadth }
    }

    pub(crate) fn id(&self) -> &[u8] {
        &self.id
    }

    /// Whether the id is one person's, and not one that strangers share.
    pub(crate) fn is_person(&self) -> bool {
        self.breadth == Breadth::Person
    }

    /// The id of this user's record of one kind, which `identity` tells from the others.
    pub(crate) fn record_id(&self, namespace: &str, kind: Kind, identity: &[&[u8]]) -> RecordId {
        let whose = [namespace.as_bytes(), self.source.as_bytes(), &self.id, kind.label()];
        RecordId::from_bytes(digest::of_fields(whose.into_iter().chain(identity.iter().copied())))
    }
}
