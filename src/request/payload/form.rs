//! URL-encoded fields, of a query or a form.
//!
//! They are decoded to bytes. Decoding to text would turn all invalid UTF-8 into one character,
//! and so make different forms equal.

use percent_encoding::percent_decode;

use super::fields::Fields;

/// The decoded fields. A value keeps its `=`, so that `flag` is not `flag=`.
pub(super) fn fields(encoded: &[u8]) -> Fields {
    let mut fields = Fields::default();
    for (name, rest) in split(encoded) {
        fields.push_with(|text| decode(name, text), |text| decode(rest, text));
    }
    fields
}

/// The decoded values of the fields called `wanted`.
pub(super) fn values(encoded: &[u8], wanted: &str) -> Vec<Vec<u8>> {
    let mut values = Vec::new();
    let mut decoded_name = Vec::new();
    for (name, rest) in split(encoded) {
        decoded_name.clear();
        decode(name, &mut decoded_name);
        if decoded_name == wanted.as_bytes() {
            let mut value = Vec::new();
            decode(rest.get(1..).unwrap_or_default(), &mut value);
            values.push(value);
        }
    }
    values
}

/// Each field's name, and the rest of it from its first `=` on.
fn split(encoded: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    encoded.split(|&byte| byte == b'&').filter(|field| !field.is_empty()).map(|field| {
        field.split_at(field.iter().position(|&byte| byte == b'=').unwrap_or(field.len()))
    })
}

fn decode(encoded: &[u8], decoded: &mut Vec<u8>) {
    for (index, word) in encoded.split(|&byte| byte == b'+').enumerate() {
        if index > 0 {
            decoded.push(b' ');
        }
        decoded.extend(percent_decode(word));
    }
}
