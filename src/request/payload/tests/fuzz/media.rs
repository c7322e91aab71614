//! `Content-Type`, against the grammar of RFC 9110.

use http::HeaderValue;
use proptest::prelude::*;

use super::super::{digest_of, head};
use super::{config, equal_digests_mean_equal_values, letters, neighbours};

const TYPES: &str = concat!(
    "(text/plain|application/json|a/b\\+json|application/x-www-form-urlencoded|multipart/form-data)",
    r#"(; ?(a|b|charset|boundary)=([xX]|latin1|"([xX;= ]|\\["\\x]){0,4}")){0,3}"#,
);
const PIECES: &[&str] =
    &[";", "=", "\"", "\\", " ", "\t", ",", "/", "+", "x", ";a=x", "\";b=\"", "é"];

/// The body is neither JSON nor multipart, so no boundary is left out of the digest.
fn digest(content_type: &[u8]) -> [u8; 32] {
    let mut head = head("", &[]);
    head.headers.insert("content-type", HeaderValue::from_bytes(content_type).unwrap());
    digest_of(&head, "body")
}

fn token<'a>(text: &mut &'a [u8]) -> Option<&'a [u8]> {
    let is_token = |byte: &&u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    text.split_off(..text.iter().take_while(is_token).count()).filter(|token| !token.is_empty())
}

fn value(text: &mut &[u8]) -> Option<Vec<u8>> {
    let Some(quoted) = text.strip_prefix(b"\"") else {
        return token(text).map(Vec::from);
    };
    *text = quoted;
    let mut value = Vec::new();
    loop {
        match *text.split_off_first()? {
            b'"' => return Some(value),
            b'\\' => value.push(*text.split_off_first()?),
            byte => value.push(byte),
        }
    }
}

/// The type and subtype, and then the parameters in a stable sort by name.
fn read(text: &[u8]) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
    let text = &mut text.trim_ascii();
    let ty = token(text)?.to_ascii_lowercase();
    *text = text.strip_prefix(b"/")?;
    let mut pairs = vec![(ty, token(text)?.to_ascii_lowercase())];
    while !text.is_empty() {
        *text = text.trim_ascii_start().strip_prefix(b";")?.trim_ascii_start();
        let Some(name) = token(text).map(<[u8]>::to_ascii_lowercase) else { continue };
        *text = text.strip_prefix(b"=")?;
        let mut value = value(text)?;
        if name == b"charset" {
            value.make_ascii_lowercase();
        }
        pairs.push((name, value));
    }
    pairs[1..].sort_by(|a, b| a.0.cmp(&b.0));
    Some(pairs)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn fuzz_equal_digests_mean_equal_types(mut texts in neighbours(TYPES, PIECES)) {
        texts.retain(|text| HeaderValue::from_bytes(&text.0).is_ok());
        // The layer's parser is more lenient than the grammar, but must not drop what it lets pass.
        equal_digests_mean_equal_values(&texts, digest, |text| Some(letters(text)))?;
        texts.retain(|text| read(&text.0).is_some());
        equal_digests_mean_equal_values(&texts, digest, read)?;
    }
}
