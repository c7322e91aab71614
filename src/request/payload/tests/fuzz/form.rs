//! URL-encoded forms, against a decoder that goes a byte at a time.

use bytes::Bytes;
use proptest::prelude::*;

use super::super::super::form_fields;
use super::super::{FORM, digest, head};
use super::{config, neighbours};

const FORMS: &str = "((a|b|%61|%FF|)(=([ab+=]|%[26][0-6bB]|%f[eF]){0,3})?&){0,5}";
const PIECES: &[&str] = &["&", "=", "+", " ", "%", "%2", "%20", "%26", "%3D", "%61", "a", ";", "é"];

fn decode(mut text: &[u8]) -> Vec<u8> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|digit| digit as u8);
    let mut decoded = Vec::new();
    while let [first, rest @ ..] = text {
        let byte;
        (byte, text) = match (first, rest.first().and_then(digit), rest.get(1).and_then(digit)) {
            (b'%', Some(high), Some(low)) => (high * 16 + low, &rest[2..]),
            (b'+', ..) => (b' ', rest),
            _ => (*first, rest),
        };
        decoded.push(byte);
    }
    decoded
}

/// Each name, with its value if it has an `=`, in a stable sort by name.
fn read(text: &[u8]) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
    let field = |field: &[u8]| {
        let mut halves = field.splitn(2, |byte| *byte == b'=').map(decode);
        (halves.next().unwrap(), halves.next())
    };
    let fields = text.split(|byte| *byte == b'&').filter(|field| !field.is_empty());
    let mut fields: Vec<_> = fields.map(field).collect();
    fields.sort_by(|a, b| a.0.cmp(&b.0));
    fields
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn fuzz_digests_are_equal_just_when_forms_are(texts in neighbours(FORMS, PIECES)) {
        let seen: Vec<_> =
            texts.iter().map(|text| (text, digest(FORM, &text.0), read(&text.0))).collect();
        for (one, other) in seen.iter().flat_map(|one| seen.iter().map(move |other| (one, other))) {
            prop_assert_eq!(one.1 == other.1, one.2 == other.2, "{:?} and {:?}", one.0, other.0);
        }
    }

    #[test]
    fn fuzz_a_field_is_found_however_it_is_spelled(texts in neighbours(FORMS, PIECES)) {
        let head = head("", &[("content-type", FORM)]);
        for text in texts {
            let fields = read(&text.0).into_iter().filter(|(name, _)| name == b"a");
            let values: Vec<_> = fields.map(|(_, value)| value.unwrap_or_default()).collect();
            let found = form_fields(&head, &Bytes::from(text.0.clone()), "a");
            prop_assert_eq!(found, values, "{:?}", text);
        }
    }
}
