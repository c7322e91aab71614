//! Multipart forms, against what a handler gets from the same bytes.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use proptest::collection::vec;
use proptest::prelude::*;

use super::super::super::form_fields;
use super::super::{MULTIPART, digest, head, multipart};
use super::{config, equal_digests_mean_equal_values, letters, neighbours};

const DISPOSITIONS: &str = r#"name=("[ab]"|a)(; filename="[fF]?")?(\r\nContent-Type: text/plain)?"#;
const PIECES: &[&str] = &[
    "\r\n",
    "\r",
    "\n",
    "--",
    "--X",
    "\r\n--X\r\n",
    "\r\n--X--",
    "\"",
    ";",
    " ",
    ":",
    "a",
    "\r\nA: b",
    "; name=b",
    "; filename=f",
];

#[derive(Debug, PartialEq)]
struct ParsedPart {
    name: String,
    headers: Vec<(String, Vec<u8>)>,
    content: Bytes,
}

fn body() -> impl Strategy<Value = String> {
    vec((DISPOSITIONS, "([aA]|\r\n|--){0,4}"), 0..4).prop_map(|parts| {
        multipart(&parts.iter().map(|(rest, content)| (&**rest, &**content)).collect::<Vec<_>>())
    })
}

/// The parts, in a stable sort by name.
fn read(body: &[u8]) -> Option<Vec<ParsedPart>> {
    let body = stream::iter([Ok::<_, Infallible>(Bytes::copy_from_slice(body))]);
    let (mut form, mut parts) = (multer::Multipart::new(body, "X"), Vec::new());
    while let Some(part) = form.next_field().now_or_never()?.ok()? {
        let name = part.name().unwrap_or_default().to_owned();
        let headers = part.headers().iter();
        let mut headers: Vec<_> =
            headers.map(|(name, value)| (name.to_string(), letters(value.as_bytes()))).collect();
        headers.sort();
        parts.push(ParsedPart { name, headers, content: part.bytes().now_or_never()?.ok()? });
    }
    parts.sort_by(|a, b| a.name.cmp(&b.name));
    Some(parts)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn fuzz_equal_digests_mean_equal_parts(texts in neighbours(body(), PIECES)) {
        equal_digests_mean_equal_values(&texts, |text| digest(MULTIPART, text), read)?;
    }

    #[test]
    fn fuzz_a_field_is_never_taken_from_another_part(texts in neighbours(body(), PIECES)) {
        let head = head("", &[("content-type", MULTIPART)]);
        for text in texts {
            let parts = read(&text.0).unwrap_or_default();
            for found in form_fields(&head, &Bytes::from(text.0.clone()), "a") {
                let is_there = parts.iter().any(|part| part.name == "a" && part.content == found);
                prop_assert!(is_there, "{:?}", text);
            }
        }
    }
}
