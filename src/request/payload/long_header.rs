//! A part's header with very many parameters, hashed as [`Parameterized`] would spell it.
//!
//! That type takes some thirty times the header's size. This takes less than the header itself.

use std::cmp::Ordering;

use sha2::{Digest, Sha256};

use super::fields::hash_number;
use super::media::Parameterized;

/// More than any client sends, and few enough to cost nothing.
const MANY: usize = 64;

pub(super) struct LongHeader<'a> {
    text: &'a str,
    essence: String,
    count: usize,
    spelled_length: usize,
}

impl<'a> LongHeader<'a> {
    pub(super) fn is_long(value: &[u8]) -> bool {
        value.iter().filter(|byte| **byte == b';').nth(MANY).is_some()
    }

    /// `None` if the value is malformed, as it is for `parse`, which reads the part before the
    /// parameters.
    pub(super) fn parse(
        value: &'a [u8],
        parse: fn(&[u8]) -> Option<Parameterized>,
    ) -> Option<Self> {
        let text = str::from_utf8(value).ok()?;
        let essence = parse(text.split(';').next()?.as_bytes())?.text(None);
        let (mut count, mut spelled_length, mut alone) = (0, essence.len(), String::new());
        for start in starts(text) {
            let parameter = until_semicolon(&text[start..]);
            alone.clear();
            alone.extend(["x/x;", parameter]);
            // The parser allows an empty parameter at the end, and nowhere else.
            if mediatype::MediaType::parse(&alone).ok()?.params.is_empty() {
                (start + parameter.len() == text.len()).then_some(())?;
                continue;
            }
            let (name, value) = split(parameter);
            count += 1;
            spelled_length += ";=\"\"".len() + name.len() + value.len();
        }
        Some(Self { text, essence, count, spelled_length })
    }

    /// Hashes the length of the one spelling, then that spelling.
    pub(super) fn hash_into(&self, hasher: &mut Sha256) {
        hash_number(hasher, self.spelled_length);
        hasher.update(&self.essence);
        // Sorted a part at a time, since even an offset is as large as a short parameter.
        let mut batch = Vec::with_capacity(self.count / 2 + 2);
        let mut last = None;
        loop {
            self.next_batch(last, &mut batch);
            for start in &batch {
                let (name, value) = split(until_semicolon(&self.text[*start as usize..]));
                hasher.update(";");
                hash_lowercase(hasher, name);
                hasher.update("=\"");
                if name.eq_ignore_ascii_case("charset") {
                    hash_lowercase(hasher, value);
                } else {
                    hasher.update(value);
                }
                hasher.update("\"");
            }
            last = batch.last().copied();
            if last.is_none() {
                return;
            }
        }
    }

    /// Leaves in `batch`, in order, some of the parameters that come straight after `last`.
    fn next_batch(&self, last: Option<u32>, batch: &mut Vec<u32>) {
        let order = |a: &u32, b: &u32| self.order(*a, *b);
        let mut first_left_out = None;
        batch.clear();
        for start in starts(self.text).take(self.count).map(|start| start as u32) {
            let is_due = last.is_none_or(|last| order(&last, &start).is_lt())
                && first_left_out.is_none_or(|bound| order(&start, &bound).is_lt());
            if !is_due {
                continue;
            }
            batch.push(start);
            if batch.len() == batch.capacity() {
                let kept = batch.len() / 2;
                first_left_out = Some(*batch.select_nth_unstable_by(kept, order).1);
                batch.truncate(kept);
            }
        }
        batch.sort_unstable_by(order);
    }

    /// By name, and within one name as they came.
    fn order(&self, a: u32, b: u32) -> Ordering {
        let name = |start: u32| {
            let rest = self.text.as_bytes()[start as usize..].iter();
            rest.take_while(|byte| **byte != b'=').map(u8::to_ascii_lowercase)
        };
        name(a).cmp(name(b)).then(a.cmp(&b))
    }
}

/// Where each parameter's name begins.
fn starts(text: &str) -> impl Iterator<Item = usize> {
    let mut end = text.find(';').unwrap_or(text.len());
    std::iter::from_fn(move || {
        let start = text.len() - text.get(end + 1..)?.trim_ascii_start().len();
        end = start + until_semicolon(&text[start..]).len();
        Some(start)
    })
}

/// Up to the first semicolon outside quotes.
fn until_semicolon(text: &str) -> &str {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let end = text.bytes().position(|byte| {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = is_quoted,
            b'"' => is_quoted = !is_quoted,
            _ => {}
        }
        byte == b';' && !is_quoted
    });
    &text[..end.unwrap_or(text.len())]
}

/// A well-formed parameter's name, and its value without the quotes.
fn split(parameter: &str) -> (&str, &str) {
    let (name, value) = parameter.trim_ascii_end().split_once('=').unwrap_or_default();
    (name, value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(value))
}

fn hash_lowercase(hasher: &mut Sha256, text: &str) {
    text.bytes().for_each(|byte| hasher.update([byte.to_ascii_lowercase()]));
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::super::fields::hash_framed;
    use super::*;

    const SOUND: [&str; 12] = [
        ";a=b",
        ";A=c",
        "; b=\"x;y\"",
        ";ab= ",
        ";a-=1",
        " ;\tz=\"\\\";\"",
        ";CharSet=UTF-8",
        ";charset=\"É\"",
        ";a=\"\"",
        ";b=\"\\\\\"",
        ";a1=B\t",
        ";*=*",
    ];
    const ODD: [&str; 10] = [";", "; ", "\"", ";a", ";a =b", ";a= b", "\\", ";=", "é", ";a=b\";\""];

    #[test]
    fn it_is_hashed_as_a_short_one_would_be() {
        let mut random = StdRng::seed_from_u64(1);
        let mut malformed = 0;
        for _ in 0..2000 {
            let count = random.random_range(0..30);
            let mut pieces: Vec<_> =
                (0..count).map(|_| SOUND[random.random_range(0..12)]).collect();
            if random.random_bool(0.5) {
                pieces.insert(random.random_range(0..=count), ODD.choose(&mut random).unwrap());
            }
            let (essence, parse): (_, fn(&[u8]) -> _) = match random.random_bool(0.5) {
                true => ("Form-Data", Parameterized::disposition),
                false => ("Text/X+json", Parameterized::media_type),
            };
            let value = essence.to_owned() + &pieces.concat();
            let short = parse(value.as_bytes()).map(|parsed| {
                let mut hasher = Sha256::new();
                hash_framed(&mut hasher, parsed.text(None).as_bytes());
                hasher.finalize()
            });
            let long = LongHeader::parse(value.as_bytes(), parse).map(|parsed| {
                let mut hasher = Sha256::new();
                parsed.hash_into(&mut hasher);
                hasher.finalize()
            });
            assert_eq!(long, short, "{value}");
            malformed += usize::from(short.is_none());
        }
        assert!((400..1000).contains(&malformed), "{malformed}");
    }
}
