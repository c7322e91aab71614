//! Whose request it is.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::sync::Arc;

use cookie::Cookie;
use http::HeaderName;
use http::header::COOKIE;
use http::request::Parts;

use super::{Ambiguous, only};
use crate::engine::{ConfigError, Kind};
use crate::response::{Rejection, RejectionKind};
use crate::{RecordId, digest};

/// Says whose request it is, so that one user's key never meets another's record.
///
/// A request in which it finds nobody, or an empty id, is refused as `scope-missing`. Take the id
/// from something that the client cannot choose freely.
///
/// ```
/// use tower_once::Scope;
///
/// #[derive(Clone)]
/// struct Claims {
///     user_id: u64,
/// }
///
/// let scope = Scope::extension(|claims: &Claims| claims.user_id).or(Scope::cookie("session"));
/// ```
#[derive(Clone)]
pub struct Scope {
    /// Each with a label for the record id, which keeps cookie `42` apart from user `42`.
    sources: Vec<(String, Source)>,
}

type FindUser = dyn Fn(&Parts) -> Option<String> + Send + Sync;

#[derive(Clone)]
enum Source {
    Function(Arc<FindUser>),
    Header(Result<HeaderName, Arc<http::Error>>),
    Cookie(String),
    Shared,
}

/// A user that a scope has found.
pub(crate) struct User<'a> {
    source: &'a str,
    id: Cow<'a, [u8]>,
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
        Self { sources: vec![(label, Source::Header(name))] }
    }

    /// The value of a cookie, such as a session's.
    pub fn cookie(name: impl Into<String>) -> Self {
        let name = name.into();
        Self { sources: vec![(format!("cookie {name}"), Source::Cookie(name))] }
    }

    /// The id that `id` finds in the request's head.
    pub fn from_fn<Id: Display>(id: impl Fn(&Parts) -> Option<Id> + Send + Sync + 'static) -> Self {
        let find = move |head: &Parts| id(head).map(|id| id.to_string());
        Self { sources: vec![("function 0".to_owned(), Source::Function(Arc::new(find)))] }
    }

    /// One scope for everybody, for routes with no user, such as a webhook's.
    ///
    /// Whoever sends the same key and payload gets the stored response.
    pub fn shared() -> Self {
        Self { sources: vec![("shared".to_owned(), Source::Shared)] }
    }

    /// Tries `other` if this finds nobody. Equal ids from the two are different users.
    ///
    /// Functions and extensions are told apart by their order, so add new ones at the end.
    #[must_use]
    pub fn or(mut self, other: Self) -> Self {
        self.sources.extend(other.sources);
        let functions =
            self.sources.iter_mut().filter(|(_, source)| matches!(source, Source::Function(_)));
        for (position, (label, _)) in functions.enumerate() {
            *label = format!("function {position}");
        }
        self
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        self.sources.iter().try_for_each(|(_, source)| match source {
            Source::Header(Err(error)) => {
                Err(ConfigError::new("scope", "has a bad header name").caused_by(Arc::clone(error)))
            }
            // Both kinds of name are HTTP tokens.
            Source::Cookie(name) => HeaderName::try_from(name).map(drop).map_err(|error| {
                ConfigError::new("scope", "has a bad cookie name").caused_by(error)
            }),
            _ => Ok(()),
        })
    }

    pub(crate) fn find<'a>(&'a self, head: &'a Parts) -> Result<User<'a>, Rejection> {
        let missing = |detail| Rejection::new(RejectionKind::ScopeMissing, detail);
        for (label, source) in &self.sources {
            let id = source
                .find(head)
                .map_err(|_| missing("The request names two users that differ."))?;
            if let Some(id) = id.filter(|id| !id.is_empty()) {
                return Ok(User { source: label, id });
            }
        }
        tracing::warn!(scope = ?self, "found no user; does authentication run before this layer?");
        Err(missing("The request does not say whose it is."))
    }
}

impl Source {
    fn find<'a>(&self, head: &'a Parts) -> Result<Option<Cow<'a, [u8]>>, Ambiguous> {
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
                let cookies =
                    pairs.filter_map(|pair| Cookie::parse(str::from_utf8(pair).ok()?).ok());
                let named = cookies.filter(|cookie| cookie.name() == name);
                only(named.map(|cookie| cookie.value_trimmed().as_bytes().to_vec().into()))
            }
            Self::Shared => Ok(Some(b"all".into())),
        }
    }
}

impl<'a> User<'a> {
    /// The owner of a job, which has no request.
    pub(crate) fn of_job(scope: &'a str) -> Self {
        Self { source: "job", id: scope.as_bytes().into() }
    }

    /// The id of this user's record of one kind, which `identity` tells from the others.
    pub(crate) fn record_id(&self, namespace: &str, kind: Kind, identity: &[&[u8]]) -> RecordId {
        let whose = [namespace.as_bytes(), self.source.as_bytes(), &self.id, kind.label()];
        RecordId::from_bytes(digest::of_fields(whose.into_iter().chain(identity.iter().copied())))
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.sources.iter().map(|(label, _)| label)).finish()
    }
}
