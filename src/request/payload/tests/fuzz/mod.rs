//! Damaged input, against a second reader of each syntax. `scripts/fuzz` runs these for longer.
//!
//! Two random texts never share a digest, so each case is a text and its near neighbours.

mod form;
mod json;
mod media;
mod multipart;

use std::fmt::Debug;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` override it.
fn config() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases: 300, rng_seed, failure_persistence: None, ..Default::default() }
}

/// A text that shows itself readably when a case fails.
#[derive(Clone, PartialEq)]
struct FuzzedText(Vec<u8>);

impl Debug for FuzzedText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "b\"{}\"", self.0.escape_ascii())
    }
}

#[derive(Clone, Debug)]
enum Edit {
    Insert(Vec<u8>),
    Overwrite(Vec<u8>),
    Remove(usize),
    Repeat(usize),
    Move(usize, Index),
    FlipCase,
    Truncate,
}

impl Edit {
    fn apply(&self, text: &mut Vec<u8>, at: Index) {
        let (length, at) = (text.len(), at.index(text.len() + 1));
        let span = |count: usize| at..length.min(at + count);
        match self {
            Self::Insert(piece) => drop(text.splice(at..at, piece.clone())),
            Self::Overwrite(piece) => drop(text.splice(span(piece.len()), piece.clone())),
            Self::Remove(count) => drop(text.drain(span(*count))),
            Self::Repeat(count) => drop(text.splice(at..at, text[span(*count)].to_vec())),
            Self::Move(count, to) => {
                let piece: Vec<u8> = text.drain(span(*count)).collect();
                let to = to.index(text.len() + 1);
                text.splice(to..to, piece);
            }
            Self::FlipCase => text[span(1)].iter_mut().for_each(|byte| *byte ^= 0x20),
            Self::Truncate => text.truncate(at),
        }
    }
}

/// A text, and then copies of it with an edit or two, which favour the `pieces` of its syntax.
fn neighbours(
    text: impl Strategy<Value = String>,
    pieces: &'static [&'static str],
) -> impl Strategy<Value = Vec<FuzzedText>> {
    let piece =
        move || prop_oneof![4 => select(pieces).prop_map(Vec::from), 1 => vec(any::<u8>(), 1)];
    let edit = prop_oneof![
        4 => piece().prop_map(Edit::Insert),
        2 => piece().prop_map(Edit::Overwrite),
        2 => (1..4_usize).prop_map(Edit::Remove),
        1 => (1..12_usize).prop_map(Edit::Repeat),
        2 => (1..12_usize, any::<Index>()).prop_map(|(count, to)| Edit::Move(count, to)),
        2 => Just(Edit::FlipCase),
        1 => Just(Edit::Truncate),
    ];
    (text, vec(vec((edit, any::<Index>()), 1..3), 1..24)).prop_map(|(text, copies)| {
        let edited = |edits: &Vec<(Edit, Index)>| {
            let mut copy = Vec::from(text.as_str());
            edits.iter().for_each(|(edit, at)| edit.apply(&mut copy, *at));
            FuzzedText(copy)
        };
        [Vec::new()].iter().chain(&copies).map(edited).collect()
    })
}

/// A text for which `read` gives `None` must share its digest with no other.
fn equal_digests_mean_equal_values<T: PartialEq + Debug>(
    texts: &[FuzzedText],
    digest: impl Fn(&[u8]) -> [u8; 32],
    read: impl Fn(&[u8]) -> Option<T>,
) -> Result<(), TestCaseError> {
    let seen: Vec<_> =
        texts.iter().map(|text| (text, digest(&text.0), read(&text.0).ok_or(text))).collect();
    for (text, digest, value) in &seen {
        if let Some((other, _, other_value)) = seen.iter().find(|other| other.1 == *digest) {
            prop_assert_eq!(value, other_value, "one digest for {:?} and {:?}", text, other);
        }
    }
    Ok(())
}

/// What no respelling of a header changes: its bytes, but for order, case, spaces and punctuation.
fn letters(header: &[u8]) -> Vec<u8> {
    let mut letters = header.to_ascii_lowercase();
    letters.retain(|byte| !b" \t\";".contains(byte));
    letters.sort_unstable();
    letters
}
