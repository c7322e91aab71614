//! Whose request it is.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::sync::Arc;

use http::HeaderName;
use http::header::{COOKIE, HOST};
use http::request::Parts;

use super::{Ambiguous, host, only};
use crate::engine::Kind;
use crate::response::{Rejection, RejectionKind};
use crate::{ConfigError, RecordId, digest};

/// Says whose request it is, so that one user never gets another user's stored response.
///
/// A request in which it finds nobody, or an empty id, is refused as `scope-missing`. Take the id
/// from something that the client cannot choose freely. Where two tenants can have a user with the
/// same id, the scope must name the tenant too, with [`and`](Self::and).
///
/// ```
/// use tower_once::Scope;
///
/// #[derive(Clone)]
/// struct Claims {
///     user_id: u64,
/// }
///
/// let user = Scope::extension(|claims: &Claims| claims.user_id);
/// let user_of_a_tenant = Scope::host().and(user);
/// ```
#[derive(Clone)]
pub struct Scope {
    /// Each with a label for the record id, which keeps cookie `42` apart from user `42`.
    choices: Vec<(String, Choice)>,
}

#[derive(Clone)]
enum Choice {
    One(Source),
    Both(Scope, Scope),
}

impl Scope {
    /// The id that `id` takes from a request extension, which authentication put there earlier.
    pub fn extension<T, Id>(id: impl Fn(&T) -> Id + Send + Sync + 'static) -> Self
    where
        T: Send + Sync + 'static,
        Id: Display,
    {
        Self::from_fn(move |head| head.extensions.get().map(&id))
    }

    /// The value of a header, such as one that a gateway sets after authentication.
    pub fn header(name: impl TryInto<HeaderName, Error: Into<http::Error>>) -> Self {
        let name = name.try_into().map_err(|error| Arc::new(error.into()));
        let label = format!("header {}", name.as_ref().map_or("", HeaderName::as_str));
        Self::of(label, Source::Header(name))
    }

    /// The value of a cookie, such as a session's.
    pub fn cookie(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::of(format!("cookie {name}"), Source::Cookie(name))
    }

    /// The id that `id` finds in the request's head.
    pub fn from_fn<Id: Display>(id: impl Fn(&Parts) -> Option<Id> + Send + Sync + 'static) -> Self {
        let find = move |head: &Parts| id(head).map(|id| id.to_string());
        Self::of("function 0".to_owned(), Source::Function(Arc::new(find)))
    }

    /// One scope for everybody, for routes with no user, such as a webhook's.
    ///
    /// Whoever sends the same key and payload gets the stored response. A repeat with no key may
    /// be a stranger's, so it gets `duplicate`, and no response is stored for it.
    pub fn shared() -> Self {
        Self::of("shared".to_owned(), Source::Shared)
    }

    /// The host that the request was sent to, for a tenant: `Scope::host().and(user)`.
    ///
    /// It is the `Host` header or HTTP/2's `:authority`, in lower case, without a final dot or the
    /// port 80 or 443. Alone, it is a [shared](Self::shared) scope for each host.
    pub fn host() -> Self {
        Self::of("host".to_owned(), Source::Host)
    }

    /// Tries `other` if this finds nobody. Equal ids from the two are different users.
    ///
    /// Record ids depend on the order of the alternatives, so add new ones at the end.
    #[must_use]
    pub fn or(mut self, other: Self) -> Self {
        self.choices.extend(other.choices);
        let (mut functions, mut pairs) = (0, 0);
        for (label, choice) in &mut self.choices {
            let (name, position) = match choice {
                Choice::One(Source::Function(_)) => ("function", &mut functions),
                Choice::Both(..) => ("pair", &mut pairs),
                Choice::One(_) => continue,
            };
            *label = format!("{name} {position}");
            *position += 1;
        }
        self
    }

    /// Needs an id from both, such as a tenant's and a user's. Two requests belong to the same user
    /// only if both ids are equal.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self { choices: vec![("pair 0".to_owned(), Choice::Both(self, other))] }
    }

    fn of(label: String, source: Source) -> Self {
        Self { choices: vec![(label, Choice::One(source))] }
    }

    /// The user with this id, if the scope has only one place in which to find them.
    pub(crate) fn sole<'a>(&'a self, id: &'a str) -> Option<User<'a>> {
        let [(label, Choice::One(_))] = &self.choices[..] else { return None };
        Some(User { source: label.into(), id: id.as_bytes().into(), breadth: Breadth::Person })
    }

    /// Whether every id that it finds is a user's own, so that it is safe to lock by the id alone.
    /// A visitor chooses a cookie or a host, and after `or` may be someone with a user's id.
    pub(crate) fn finds_only_users(&self) -> bool {
        let is_fixed = |scope: &Self| {
            matches!(scope.choices[..], [(_, Choice::One(Source::Host | Source::Shared))])
        };
        match &self.choices[..] {
            [(_, Choice::One(source))] => matches!(source, Source::Function(_) | Source::Header(_)),
            [(_, Choice::Both(first, second))] => {
                let parts = [first, second];
                parts.iter().any(|part| part.finds_only_users())
                    && parts.iter().all(|part| part.finds_only_users() || is_fixed(part))
            }
            _ => false,
        }
    }

    /// Whether any request can have a user with exactly this id.
    pub(crate) fn can_find(&self, id: &str) -> bool {
        self.choices.iter().any(|(_, choice)| match choice {
            Choice::One(Source::Header(_)) if id != id.trim_ascii() => false,
            Choice::One(source) => {
                let found = source.take(&mut std::iter::once(id)).ok().flatten();
                !id.is_empty() && found.as_deref() == Some(id.as_bytes())
            }
            Choice::Both(first, second) => id
                .match_indices('/')
                .any(|(at, _)| first.can_find(&id[..at]) && second.can_find(&id[at + 1..])),
        })
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        self.choices.iter().try_for_each(|(_, choice)| match choice {
            Choice::One(source) => source.check(),
            Choice::Both(first, second) => first.check().and_then(|()| second.check()),
        })
    }

    pub(crate) fn find<'a>(&'a self, head: &'a Parts) -> Result<User<'a>, Rejection> {
        let found = self.first(&mut |source| source.find(head));
        found.map_err(|_| missing("The request names two users that differ."))?.ok_or_else(|| {
            tracing::warn!(scope = ?self, "found no user; does authentication run before this layer?");
            missing("The request has no signed-in user.")
        })
    }

    /// The user of a request that had `ids`, one for each source that was tried, in order.
    pub(crate) fn named<'a>(&'a self, ids: &[&'a str]) -> Result<User<'a>, Rejection> {
        let mut ids = ids.iter().copied();
        let found = self.first(&mut |source| source.take(&mut ids)).ok().flatten();
        found.filter(|_| ids.next().is_none()).ok_or_else(|| {
            missing("Give one id for each part of the scope, up to the one that found the user.")
        })
    }

    fn first<'a>(
        &'a self,
        read: &mut impl FnMut(&Source) -> FoundId<'a>,
    ) -> Result<Option<User<'a>>, Ambiguous> {
        for (label, choice) in &self.choices {
            let user = match choice {
                Choice::One(source) => read(source)?.filter(|id| !id.is_empty()).map(|id| {
                    let breadth = match source {
                        Source::Host => Breadth::Host,
                        Source::Shared => Breadth::Crowd,
                        _ => Breadth::Person,
                    };
                    User { source: label.into(), id, breadth }
                }),
                Choice::Both(first, second) => (first.first(read)?.zip(second.first(read)?))
                    .map(|(first, second)| User::pair(label, &first, &second)),
            };
            if user.is_some() {
                return Ok(user);
            }
        }
        Ok(None)
    }
}

fn missing(detail: &'static str) -> Rejection {
    Rejection::new(RejectionKind::ScopeMissing, detail)
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut list = f.debug_list();
        for (label, choice) in &self.choices {
            match choice {
                Choice::One(_) => list.entry(label),
                Choice::Both(first, second) => list.entry(&(first, second)),
            };
        }
        list.finish()
    }
}

type FoundId<'a> = Result<Option<Cow<'a, [u8]>>, Ambiguous>;
type FindUser = dyn Fn(&Parts) -> Option<String> + Send + Sync;

const EVERYBODY: &[u8] = b"all";

/// A place in a request where an id can be.
#[derive(Clone)]
enum Source {
    Function(Arc<FindUser>),
    Header(Result<HeaderName, Arc<http::Error>>),
    Cookie(String),
    Host,
    Shared,
}

impl Source {
    fn check(&self) -> Result<(), ConfigError> {
        match self {
            Self::Header(Err(error)) => {
                Err(ConfigError::new("scope", "has a bad header name").caused_by(Arc::clone(error)))
            }
            // Both kinds of name are HTTP tokens.
            Self::Cookie(name) => HeaderName::try_from(name).map(drop).map_err(|error| {
                ConfigError::new("scope", "has a bad cookie name").caused_by(error)
            }),
            _ => Ok(()),
        }
    }

    fn find<'a>(&self, head: &'a Parts) -> FoundId<'a> {
        match self {
            Self::Function(find) => Ok(find(head).map(|id| id.into_bytes().into())),
            Self::Header(Ok(name)) => only(
                head.headers.get_all(name).iter().map(|value| value.as_bytes().trim_ascii().into()),
            ),
            Self::Header(Err(_)) => Ok(None),
            Self::Cookie(name) => {
                // Split as bytes, so that another cookie's bad encoding does not hide this one.
                let lines = head.headers.get_all(COOKIE).iter();
                let pairs = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
                let pairs = pairs.filter_map(|pair| str::from_utf8(pair).ok()?.split_once('='));
                // Only ASCII space is cut from a name's start, or `__Host-` could be forged.
                let named = pairs.filter(|(found, _)| found.trim_ascii_start().trim_end() == name);
                only(named.map(|(_, value)| {
                    let value = value.trim();
                    let unquoted = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
                    unquoted.unwrap_or(value).as_bytes().into()
                }))
            }
            Self::Host => {
                // HTTP/2 has it in the URI. With both, there is no telling which the app reads.
                let in_uri = head.uri.authority().map(|authority| authority.as_str().as_bytes());
                let in_headers = head.headers.get_all(HOST).iter().map(|value| value.as_bytes());
                Ok(only(in_uri.into_iter().chain(in_headers).map(host_id))?.flatten())
            }
            Self::Shared => Ok(Some(EVERYBODY.into())),
        }
    }

    /// What [`find`](Self::find) gives for a request that had the next of `ids` in this place.
    fn take<'a>(&self, ids: &mut impl Iterator<Item = &'a str>) -> FoundId<'a> {
        Ok(match self {
            Self::Shared => Some(EVERYBODY.into()),
            Self::Host => ids.next().and_then(|id| host_id(id.as_bytes())),
            _ => ids.next().map(|id| id.as_bytes().into()),
        })
    }
}

/// One spelling. Behind a proxy the scheme is unknown, so both default ports are left out.
fn host_id<'a>(text: &[u8]) -> Option<Cow<'a, [u8]>> {
    let (name, port) = host::parse(text)?;
    let host = match port {
        None | Some(80 | 443) => name,
        Some(port) => format!("{name}:{port}"),
    };
    Some(host.into_bytes().into())
}

/// A user that a scope has found.
pub(crate) struct User<'a> {
    /// Keeps cookie `42` apart from user `42`.
    source: Cow<'a, str>,
    id: Cow<'a, [u8]>,
    breadth: Breadth,
}

/// Whom an id stands for.
#[derive(Clone, Copy, PartialEq)]
enum Breadth {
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
    fn pair(label: &str, first: &Self, second: &Self) -> Self {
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
