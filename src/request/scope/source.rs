//! The places in a request where an id can be.

use std::borrow::Cow;
use std::sync::Arc;

use http::HeaderName;
use http::header::{COOKIE, HOST};
use http::request::Parts;

use crate::ConfigError;
use crate::request::{Ambiguous, host, only};

pub(super) type FoundId<'a> = Result<Option<Cow<'a, [u8]>>, Ambiguous>;
type FindUser = dyn Fn(&Parts) -> Option<String> + Send + Sync;

const EVERYBODY: &[u8] = b"all";

#[derive(Clone)]
pub(super) enum Source {
    Function(Arc<FindUser>),
    Header(Result<HeaderName, Arc<http::Error>>),
    Cookie(String),
    Host,
    Shared,
}

impl Source {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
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

    pub(super) fn find<'a>(&self, head: &'a Parts) -> FoundId<'a> {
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
    pub(super) fn take<'a>(&self, ids: &mut impl Iterator<Item = &'a str>) -> FoundId<'a> {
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
