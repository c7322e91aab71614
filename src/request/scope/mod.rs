//! Whose request it is.

mod source;
mod user;

use std::fmt::{self, Display};
use std::sync::Arc;

use http::HeaderName;
use http::request::Parts;

use self::source::{FoundId, Source};
use self::user::Breadth;
pub(crate) use self::user::User;
use super::Ambiguous;
use crate::ConfigError;
use crate::response::{Rejection, RejectionKind};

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
