//! What a request's headers say about its body, in one spelling.

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};
use mediatype::MediaType;

use super::fields::{Fields, HashedAs};

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data";

/// How a body is to be parsed.
pub(super) enum Syntax<'a> {
    Json,
    Form,
    Multipart { boundary: &'a str },
    Opaque,
}

/// A request's `Content-Type` and `Content-Encoding`.
pub(super) enum Media<'a> {
    /// Exactly `application/json`, not encoded: the common case, which needs no parsing.
    PlainJson,
    /// One well-formed type, not encoded.
    Typed(Parameterized),
    /// No type, several, a malformed one, or an encoded body.
    Other(&'a HeaderMap),
}

impl<'a> Media<'a> {
    pub(super) fn of(headers: &'a HeaderMap) -> Self {
        let mut types = headers.get_all(CONTENT_TYPE).iter();
        match (types.next(), types.next(), encodings(headers).next()) {
            (Some(only), None, None) if only == JSON => Self::PlainJson,
            (Some(only), None, None) => {
                request_type(only).map_or(Self::Other(headers), Self::Typed)
            }
            _ => Self::Other(headers),
        }
    }

    pub(super) fn syntax(&self) -> Syntax<'_> {
        match self {
            Self::PlainJson => Syntax::Json,
            // In another charset, `é` and `\u00e9` are not the same text.
            Self::Typed(ty) if ty.is_json() && ty.all("charset").next().is_none() => Syntax::Json,
            Self::Typed(ty) if ty.essence == FORM => Syntax::Form,
            Self::Typed(ty) if ty.essence == MULTIPART => {
                let mut boundaries = ty.all("boundary");
                match (boundaries.next(), boundaries.next()) {
                    (Some(boundary), None) if !boundary.is_empty() => {
                        Syntax::Multipart { boundary }
                    }
                    _ => Syntax::Opaque,
                }
            }
            Self::Typed(_) | Self::Other(_) => Syntax::Opaque,
        }
    }

    /// The headers to hash, less what a body that was parsed as `kind` makes redundant.
    pub(super) fn fields(&self, kind: HashedAs) -> Fields {
        let mut fields = Fields::default();
        let mut push_type = |text: &[u8]| {
            if kind != HashedAs::Json || text != JSON.as_bytes() {
                fields.push(b"content-type", text);
            }
        };
        match self {
            Self::PlainJson => push_type(JSON.as_bytes()),
            Self::Typed(ty) => {
                push_type(ty.text((kind == HashedAs::Multipart).then_some("boundary")).as_bytes());
            }
            Self::Other(headers) => {
                for value in headers.get_all(CONTENT_TYPE) {
                    let text = request_type(value).map(|ty| ty.text(None));
                    push_type(text.as_ref().map_or(value.as_bytes(), String::as_bytes));
                }
                for encoding in encodings(headers) {
                    fields.push(b"content-encoding", &encoding.to_ascii_lowercase());
                }
            }
        }
        fields
    }
}

/// The content codings that change the body.
fn encodings(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(CONTENT_ENCODING).into_iter();
    values
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(b"identity"))
}

/// A request's type, less a `charset=utf-8` that says nothing new.
fn request_type(value: &HeaderValue) -> Option<Parameterized> {
    let mut ty = Parameterized::media_type(value.as_bytes())?;
    let utf8_by_default = ty.is_json() || ty.essence == FORM || ty.essence == MULTIPART;
    if utf8_by_default && ty.all("charset").all(|charset| charset == "utf-8") {
        ty.parameters.retain(|(name, _)| name != "charset");
    }
    Some(ty)
}

/// A header value such as `text/plain; charset=utf-8` or `form-data; name="a"`.
pub(super) struct Parameterized {
    essence: String,
    /// Sorted by name.
    parameters: Vec<(String, String)>,
}

impl Parameterized {
    pub(super) fn media_type(value: &[u8]) -> Option<Self> {
        Self::parse(str::from_utf8(value).ok()?)
    }

    /// A disposition has the syntax of a media type from its subtype on.
    pub(super) fn disposition(value: &[u8]) -> Option<Self> {
        let mut parsed = Self::parse(&format!("x/{}", str::from_utf8(value).ok()?))?;
        parsed.essence.drain(.."x/".len());
        Some(parsed)
    }

    fn parse(text: &str) -> Option<Self> {
        let parsed = MediaType::parse(text.trim_ascii()).ok()?;
        let mut parameters = Vec::with_capacity(parsed.params.len());
        for (name, value) in parsed.params.iter() {
            let name = name.as_str().to_ascii_lowercase();
            // Backslashes stay, since parsers disagree on whether `"C:\a"` is `"C:a"`.
            let value = value.as_str();
            let unquoted = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
            let mut value = unquoted.unwrap_or(value).to_owned();
            if name == "charset" {
                value.make_ascii_lowercase();
            }
            parameters.push((name, value));
        }
        parameters.sort_by(|a, b| a.0.cmp(&b.0));
        let essence = text.split(';').next()?.trim_ascii().to_ascii_lowercase();
        Some(Self { essence, parameters })
    }

    /// The one spelling, less the parameter `without`. It parses, so it is never equal to a value
    /// that is hashed as it came for not parsing.
    pub(super) fn text(&self, without: Option<&str>) -> String {
        let mut text = self.essence.clone();
        for (name, value) in self.parameters.iter().filter(|(name, _)| Some(&**name) != without) {
            text.extend([";", name, "=\"", value, "\""]);
        }
        text
    }

    fn is_json(&self) -> bool {
        self.essence == JSON || self.essence.ends_with("+json")
    }

    fn all(&self, wanted: &str) -> impl Iterator<Item = &str> {
        self.parameters.iter().filter(move |(name, _)| name == wanted).map(|(_, value)| &**value)
    }
}
