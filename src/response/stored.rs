//! A response as a record's answer: the status and then, if it is kept, the headers, the trailers
//! and the body. See `docs/stored-format.md`.

use bytes::Bytes;
use http::header::{CONNECTION, SET_COOKIE};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use crate::engine::Answer;
pub(crate) use crate::engine::{Cookies, Keep};

pub(crate) const STATUS_LENGTH: usize = 2;
/// Ends a list of fields: a name of no length.
const END_OF_FIELDS: u8 = 0;

/// Keeps one response out of the store, such as one that shows a secret. Put it in the response's
/// extensions. With axum it is a response part.
///
/// The client gets the response. Only its status is stored, and duplicates get the `duplicate`
/// refusal. It does not affect the [`Outcome`](crate::Outcome).
///
/// ```
/// # #[cfg(feature = "axum")] {
/// use tower_once::DoNotStore;
/// # fn new_api_key() -> String { String::new() }
///
/// async fn create_api_key() -> (DoNotStore, String) {
///     (DoNotStore, new_api_key())
/// }
/// # let _: axum::Router = axum::Router::new().route("/", axum::routing::post(create_api_key));
/// # }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DoNotStore;

#[cfg(feature = "axum")]
impl axum::response::IntoResponseParts for DoNotStore {
    type Error = std::convert::Infallible;

    fn into_response_parts(
        self,
        mut parts: axum::response::ResponseParts,
    ) -> Result<axum::response::ResponseParts, Self::Error> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}

/// An answer that has its head, and waits for the rest.
pub(crate) struct Draft {
    bytes: Vec<u8>,
    cookies: Vec<u8>,
    is_redirect: bool,
    keep: Keep,
}

impl Draft {
    pub(crate) fn new(head: &Parts, keep: Keep, expected_body: u64) -> Self {
        let is_marked = head.extensions.get::<DoNotStore>().is_some();
        let keep = if is_marked { Keep::STATUS_ONLY } else { keep };
        let room = keep.max_body.map_or(0, |_| 128 + expected_body.min(4096) as usize);
        let mut bytes = Vec::with_capacity(STATUS_LENGTH + room);
        bytes.extend(head.status.as_u16().to_be_bytes());
        let mut draft =
            Self { bytes, cookies: Vec::new(), is_redirect: is_redirect(head.status), keep };
        if keep.max_body.is_some() {
            draft.push_fields(&head.headers);
        }
        draft
    }

    /// A job's value is stored as the body of a bare 200, so that there is one stored format.
    pub(crate) fn of_value(keep: Keep) -> Self {
        Self::new(&http::Response::new(()).into_parts().0, keep, 0)
    }

    fn push_fields(&mut self, fields: &HeaderMap) {
        let connection = fields.get_all(CONNECTION);
        let listed = |name: &HeaderName| {
            let mut options =
                connection.iter().flat_map(|list| list.as_bytes().split(|b| *b == b','));
            options.any(|option| option.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
        };
        for (name, value) in fields {
            let place = match self.keep.cookies {
                _ if is_transient(name) || listed(name) => continue,
                Cookies::Dropped if name == SET_COOKIE => continue,
                Cookies::Aside if name == SET_COOKIE => &mut self.cookies,
                _ => &mut self.bytes,
            };
            // Writing to a vector cannot fail.
            let _ =
                postcard::to_io(&(name.as_str(), serde_bytes::Bytes::new(value.as_bytes())), place);
        }
        self.bytes.push(END_OF_FIELDS);
    }

    pub(crate) fn fits(&self, body_length: usize) -> bool {
        self.keep.max_body.is_some_and(|max_body| body_length <= max_body)
    }

    pub(crate) fn whole(mut self, body: &[u8], trailers: Option<&HeaderMap>) -> Answer {
        if !self.fits(body.len()) {
            return self.status_only();
        }
        match trailers {
            Some(trailers) => self.push_fields(trailers),
            None => self.bytes.push(END_OF_FIELDS),
        }
        self.bytes.extend_from_slice(body);
        if !self.cookies.is_empty() {
            self.cookies.push(END_OF_FIELDS);
        }
        let depends_on_age = self.is_redirect || !self.cookies.is_empty();
        Answer { bytes: self.bytes, brief: STATUS_LENGTH, cookies: self.cookies, depends_on_age }
    }

    pub(crate) fn status_only(mut self) -> Answer {
        self.bytes.truncate(STATUS_LENGTH);
        Answer { bytes: self.bytes, brief: STATUS_LENGTH, ..Answer::default() }
    }
}

/// What a form's handler answers. The browser then loads the true state, whatever was replayed.
pub(super) fn is_redirect(status: StatusCode) -> bool {
    matches!(status, StatusCode::FOUND | StatusCode::SEE_OTHER)
}

/// The date, and the fields that describe one connection and not the response.
fn is_transient(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "date"
            | "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

pub(crate) struct Stored {
    pub(crate) status: StatusCode,
    pub(crate) content: Option<Content>,
}

pub(crate) struct Content {
    pub(crate) headers: HeaderMap,
    pub(crate) trailers: Option<HeaderMap>,
    pub(crate) body: Bytes,
}

impl Stored {
    /// The values and the body share `answer`'s buffer.
    pub(crate) fn decode(answer: &Bytes) -> Option<Self> {
        let (status, rest) = answer.split_first_chunk()?;
        let status = StatusCode::from_u16(u16::from_be_bytes(*status)).ok()?;
        if rest.is_empty() {
            return Some(Self { status, content: None });
        }
        let (headers, rest) = take_fields(answer, rest)?;
        let (trailers, body) = take_fields(answer, rest)?;
        let trailers = (!trailers.is_empty()).then_some(trailers);
        Some(Self {
            status,
            content: Some(Content { headers, trailers, body: answer.slice_ref(body) }),
        })
    }
}

pub(super) fn take_fields<'a>(answer: &Bytes, mut rest: &'a [u8]) -> Option<(HeaderMap, &'a [u8])> {
    let mut fields = HeaderMap::new();
    while *rest.first()? != END_OF_FIELDS {
        let ((name, value), after): ((&[u8], &[u8]), _) = postcard::take_from_bytes(rest).ok()?;
        let value = HeaderValue::from_maybe_shared(answer.slice_ref(value)).ok()?;
        fields.try_append(HeaderName::from_bytes(name).ok()?, value).ok()?;
        rest = after;
    }
    Some((fields, rest.get(1..)?))
}

#[cfg(test)]
mod tests {
    mod fuzz;

    use super::*;

    const VERSION_ONE: &[u8] = b"\x00\xc9\x01a\x01\xff\x01a\x012\x00\x01t\x02ok\x00body";

    #[test]
    fn version_one_is_pinned() {
        let response =
            http::Response::builder().status(201).header("a", &b"\xff"[..]).header("a", "2");
        let (head, ()) = response.body(()).unwrap().into_parts();
        let trailers = HeaderMap::from_iter([("t".parse().unwrap(), "ok".parse().unwrap())]);
        let draft = || Draft::new(&head, Keep { max_body: Some(4), cookies: Cookies::Dropped }, 4);
        assert_eq!(draft().whole(b"body", Some(&trailers)).bytes, VERSION_ONE);
        assert_eq!(draft().whole(b"body!", None).bytes, b"\x00\xc9");

        let stored = Stored::decode(&Bytes::from_static(VERSION_ONE)).unwrap();
        let content = stored.content.unwrap();
        assert_eq!((stored.status, content.headers), (head.status, head.headers));
        assert_eq!((content.trailers, &content.body[..]), (Some(trailers), &b"body"[..]));
    }

    #[test]
    fn a_cut_head_does_not_read() {
        for length in (0..VERSION_ONE.len() - 4).filter(|length| *length != STATUS_LENGTH) {
            assert!(Stored::decode(&Bytes::from_static(&VERSION_ONE[..length])).is_none());
        }
    }
}
