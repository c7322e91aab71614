//! Spelling a value in SQL as pieces of the one that it replaces.
//!
//! Several statements share a round trip only as text, which a database or sqlx may log. A marker
//! repeats its claim's path, key and label, so the text names their places and not their bytes.

use std::ops::Range;

/// A shorter match is not worth a piece.
const SHORTEST_COPY: usize = 4;
/// Sealed values have nothing in common, and a search for each of their bytes would take seconds.
const MAX_MISSES: usize = 256;

#[derive(Debug, PartialEq)]
enum Piece {
    Copied(Range<usize>),
    New(Vec<u8>),
}

/// Expressions that join up to `new` where the column `value` holds `old`. `literal` spells bytes
/// from their hex digits.
pub(super) fn splice(old: &[u8], new: &[u8], literal: fn(&str) -> String) -> Vec<String> {
    let spell = |piece| match piece {
        Piece::Copied(range) => format!("substr(value, {}, {})", range.start + 1, range.len()),
        Piece::New(bytes) => literal(&hex::encode(bytes)),
    };
    pieces(old, new).into_iter().map(spell).collect()
}

fn pieces(old: &[u8], mut new: &[u8]) -> Vec<Piece> {
    // Never empty, so that the pieces always make an expression.
    let (mut pieces, mut from) = (vec![Piece::New(Vec::new())], 0);
    while let Some(&byte) = new.first() {
        // The two values have their parts in one order, so the search goes on from the last match.
        let mut starts = (from..old.len()).chain(0..from);
        let is_hopeless = matches!(pieces.last(), Some(Piece::New(run)) if run.len() >= MAX_MISSES);
        let head = new.get(..SHORTEST_COPY).filter(|_| !is_hopeless);
        let taken = match head.and_then(|head| starts.find(|&at| old[at..].starts_with(head))) {
            Some(start) => {
                let length = old[start..].iter().zip(new).take_while(|(a, b)| a == b).count();
                from = start + length;
                pieces.push(Piece::Copied(start..from));
                length
            }
            None => {
                match pieces.last_mut() {
                    Some(Piece::New(bytes)) => bytes.push(byte),
                    _ => pieces.push(Piece::New(vec![byte])),
                }
                1
            }
        };
        new = &new[taken..];
    }
    pieces
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::test_runner::{Config, RngSeed};
    use proptest::{prop_assert_eq, proptest};

    use super::*;

    #[test]
    fn only_what_has_changed_is_spelled_out() {
        let spelled = splice(b"owner0/charges7", b"owner33/charges", |hex| format!("x'{hex}'"));
        assert_eq!(spelled, ["x''", "substr(value, 1, 5)", "x'3333'", "substr(value, 7, 8)"]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn the_pieces_join_up(old in vec(0..3_u8, 0..80), new in vec(0..3_u8, 0..80)) {
            let joined = pieces(&old, &new).into_iter().flat_map(|piece| match piece {
                Piece::Copied(range) => old[range].to_vec(),
                Piece::New(bytes) => bytes,
            });
            prop_assert_eq!(Vec::from_iter(joined), new);
        }
    }
}
