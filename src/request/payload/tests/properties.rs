//! Random values, written in random spellings. A value's alphabet is tiny, so that a pair of
//! values is often equal or nearly so.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::super::json;
use super::{FORM, JSON, digest, digest_of, head};

/// Values under names: the order counts within a name, and nowhere else.
type Named<K, V> = BTreeMap<K, Vec<V>>;

/// Asserts that two spellings of a value share a digest, and that no two values do.
fn assert_one_digest_for_each_value<T: PartialEq + Debug>(
    generate: impl Fn(&mut StdRng) -> T,
    spell_and_digest: impl Fn(&mut StdRng, &T) -> [u8; 32],
) {
    let rng = &mut StdRng::seed_from_u64(1);
    let mut seen = HashMap::new();
    for _ in 0..2000 {
        let value = generate(rng);
        let digest = spell_and_digest(rng, &value);
        assert!(digest == spell_and_digest(rng, &value), "two digests for {value:?}");
        if let Some(earlier) = seen.get(&digest) {
            assert_eq!(earlier, &value, "one digest for both");
        }
        seen.insert(digest, value);
    }
    assert!(seen.len() > 500, "too few different values");
}

fn pick<T: Copy>(rng: &mut StdRng, items: &[T]) -> T {
    *items.choose(rng).unwrap()
}

fn few<T: Copy, C: FromIterator<T>>(rng: &mut StdRng, alphabet: &[T]) -> C {
    (0..rng.random_range(0..3)).map(|_| pick(rng, alphabet)).collect()
}

fn named<K: Ord, V>(rng: &mut StdRng, entry: impl Fn(&mut StdRng) -> (K, V)) -> Named<K, V> {
    let mut named = Named::new();
    for _ in 0..rng.random_range(0..5) {
        let (name, value) = entry(rng);
        named.entry(name).or_default().push(value);
    }
    named
}

/// Spells the entries in any order that keeps the order within each name.
fn shuffled<K: Ord, V>(
    rng: &mut StdRng,
    named: &Named<K, V>,
    spell: impl Fn(&mut StdRng, &K, &V) -> String,
) -> Vec<String> {
    let mut names: Vec<_> = named.iter().flat_map(|(name, all)| vec![name; all.len()]).collect();
    names.shuffle(rng);
    let mut left: BTreeMap<_, _> = named.iter().map(|(name, all)| (name, all.iter())).collect();
    let next = |name| spell(rng, name, left.get_mut(name).unwrap().next().unwrap());
    names.into_iter().map(next).collect()
}

#[derive(Debug, PartialEq)]
enum Json {
    Literal(&'static str),
    Text(String),
    Array(Vec<Json>),
    Object(Named<String, Json>),
}

fn text(rng: &mut StdRng) -> String {
    let tail: String = few(rng, &['a', '"', '\\', '/', ',', ':', '\n', '\0', 'é', 'ÿ', '😀']);
    "a".repeat(pick(rng, &[0, 0, 0, 0, 6, 7, 15, 300])) + &tail
}

fn json_value(rng: &mut StdRng, depth: u32) -> Json {
    let literals = ["null", "true", "false", "0", "-0", "1", "1.0", "10", "1e1", "1E+1", "-2.5e-3"];
    match rng.random_range(0..if depth == 0 { 2 } else { 5 }) {
        0 => Json::Literal(pick(rng, &literals)),
        1 => Json::Text(text(rng)),
        2 => Json::Array((0..rng.random_range(0..3)).map(|_| json_value(rng, depth - 1)).collect()),
        _ => Json::Object(named(rng, |rng| (text(rng), json_value(rng, depth - 1)))),
    }
}

fn spell_text(rng: &mut StdRng, text: &str) -> String {
    let spell = |character: char| match (character, rng.random_range(0..4)) {
        ('"' | '\\', 0..2) | ('/', 0) => format!("\\{character}"),
        ('\n', 0..2) => "\\n".into(),
        (' '.., 0..2) => character.into(),
        (_, case) => (character.encode_utf16(&mut [0; 2]).iter())
            .map(|unit| if case == 2 { format!("\\u{unit:04x}") } else { format!("\\u{unit:04X}") })
            .collect(),
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}

fn spell_json(rng: &mut StdRng, value: &Json) -> String {
    let space = |rng: &mut StdRng| pick(rng, &["", "", " ", "\r\n\t"]);
    let spelled = match value {
        Json::Literal(literal) => (*literal).into(),
        Json::Text(text) => spell_text(rng, text),
        Json::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| spell_json(rng, item)).collect();
            format!("[{}{}]", items.join(","), space(rng))
        }
        Json::Object(members) => {
            let members = shuffled(rng, members, |rng, name, value| {
                let name = [space(rng), &spell_text(rng, name), space(rng)].concat();
                format!("{name}:{}", spell_json(rng, value))
            });
            format!("{{{}{}}}", members.join(","), space(rng))
        }
    };
    [space(rng), &spelled, space(rng)].concat()
}

#[test]
fn each_json_value_has_one_digest_of_its_own() {
    assert_one_digest_for_each_value(
        |rng| json_value(rng, 2),
        |rng, value| digest(JSON, spell_json(rng, value)),
    );
}

#[test]
fn the_scanner_accepts_what_serde_json_accepts() {
    let rng = &mut StdRng::seed_from_u64(2);
    let mut verdicts = [0; 2];
    for _ in 0..10_000 {
        let value = json_value(rng, 1);
        let mut body = spell_json(rng, &value).into_bytes();
        let at = rng.random_range(0..body.len());
        let byte = pick(rng, b"{}[]\",:\\/ubfrtdD019eE+-. \n\x0C\x1F\x7F\x80\xFF");
        match rng.random_range(0..4) {
            0 => body.insert(at, byte),
            1 => body[at] = byte,
            2 => body.truncate(at),
            _ => drop(body.remove(at)),
        }
        let expected = match serde_json::from_slice::<serde_json::Value>(&body) {
            // The scanner never evaluates a number, so none is too large for it.
            Err(error) if error.to_string().starts_with("number out of range") => continue,
            result => result.is_ok(),
        };
        assert_eq!(json::canonical(&body).is_some(), expected, "{}", body.escape_ascii());
        verdicts[usize::from(expected)] += 1;
    }
    assert!(verdicts.iter().all(|&count| count > 1000), "one-sided: {verdicts:?}");
}

fn form_value(rng: &mut StdRng) -> Named<Vec<u8>, Vec<u8>> {
    let alphabet = b"a1 +&=%\x00\xFE\xFF";
    named(rng, |rng| (few(rng, alphabet), few(rng, alphabet)))
}

fn spell_form(rng: &mut StdRng, form: &Named<Vec<u8>, Vec<u8>>) -> String {
    let encode = |rng: &mut StdRng, bytes: &[u8]| -> String {
        let spell = |&byte: &u8| match (byte, rng.random_range(0..3)) {
            (b' ', 0) => "+".into(),
            (b'a' | b'1', 0) => char::from(byte).into(),
            (_, 1) => format!("%{byte:02x}"),
            _ => format!("%{byte:02X}"),
        };
        bytes.iter().map(spell).collect()
    };
    shuffled(rng, form, |rng, name, value| encode(rng, name) + "=" + &encode(rng, value)).join("&")
}

#[test]
fn each_form_has_one_digest_of_its_own() {
    assert_one_digest_for_each_value(form_value, |rng, form| digest(FORM, spell_form(rng, form)));
}

#[test]
fn each_query_has_one_digest_of_its_own() {
    assert_one_digest_for_each_value(form_value, |rng, query| {
        digest_of(&head(&spell_form(rng, query), &[]), "")
    });
}

#[derive(Debug, PartialEq)]
struct Part {
    file_name: Option<&'static str>,
    media_type: Option<&'static str>,
    content: String,
}

fn spell_part(rng: &mut StdRng, name: &str, part: &Part) -> String {
    let mut parameters = vec![("name", name)];
    parameters.extend(part.file_name.map(|file_name| ("filename", file_name)));
    parameters.shuffle(rng);
    let mut disposition =
        pick(rng, &["Content-Disposition: form-data", "content-disposition:Form-Data"]).to_owned();
    for (name, value) in parameters {
        let quote = if value.is_ascii() { pick(rng, &["", "\""]) } else { "\"" };
        disposition += &format!(";{}{name}={quote}{value}{quote}", pick(rng, &["", " "]));
    }
    let mut headers = vec![disposition];
    headers.extend(part.media_type.map(|media_type| match rng.random() {
        true => format!("Content-Type: {media_type}"),
        false => format!("CONTENT-TYPE:  {}", media_type.to_uppercase()),
    }));
    headers.shuffle(rng);
    format!("{}\r\n\r\n{}", headers.join("\r\n"), part.content)
}

#[test]
fn each_multipart_form_has_one_digest_of_its_own() {
    let part = |rng: &mut StdRng| {
        let part = Part {
            file_name: pick(rng, &[None, None, Some(""), Some("a"), Some("单.txt")]),
            media_type: pick(rng, &[None, None, Some("text/plain"), Some("image/png")]),
            content: few(rng, &["a", "\r\n", "--", "\0"]),
        };
        (pick(rng, &["a", "b", "ab", "é"]), part)
    };
    assert_one_digest_for_each_value(
        |rng| named(rng, part),
        |rng, parts| {
            let boundary = format!("Boundary{}", rng.random::<u32>());
            let parts = shuffled(rng, parts, |rng, name, part| {
                format!("--{boundary}\r\n{}\r\n", spell_part(rng, name, part))
            });
            let body = format!("{}--{boundary}--{}", parts.concat(), pick(rng, &["", "\r\n"]));
            let quote = pick(rng, &["", "\""]);
            digest(&format!("multipart/form-data; boundary={quote}{boundary}{quote}"), body)
        },
    );
}
