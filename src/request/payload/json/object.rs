//! Putting an object's members in order.

use std::cmp::Ordering;

use sha2::{Digest, Sha256};

use super::STRING_END;
use super::lexical::bytes_equal;

/// Stands before the hash of a long object.
const HASHED: u8 = b'#';
/// An object whose output is longer than this is replaced by its hash.
const MAX_INLINE_OBJECT: usize = 512;
/// A stable sort needs a second buffer, so more members than this are sorted in place.
const MAX_STABLE_SORT: usize = 1024;

/// Sorts, and if it is long hashes, the object `out[start..]`, whose members start at
/// `members[first..]`. Returns where it now ends.
// Not inlined, to keep its buffer out of the recursion's stack frames.
#[inline(never)]
pub(super) fn finish_object(
    out: &mut [u8],
    start: usize,
    members: &mut Vec<u32>,
    first: usize,
) -> usize {
    let len = out.len() - start;
    let in_order = members[first..].is_sorted_by(|&a, &b| compare_names(out, a, b).is_le());
    if len > MAX_INLINE_OBJECT {
        let mut hasher = Sha256::new();
        if in_order {
            hasher.update(&out[start..]);
        } else {
            write_sorted(out, members, first, |piece| hasher.update(piece));
        }
        let hash = hasher.finalize();
        out[start] = HASHED;
        out[start + 1..][..hash.len()].copy_from_slice(&hash);
        return start + 1 + hash.len();
    }
    if !in_order {
        let (mut sorted, mut filled) = ([0; MAX_INLINE_OBJECT], 0);
        write_sorted(out, members, first, |piece| {
            sorted[filled..][..piece.len()].copy_from_slice(piece);
            filled += piece.len();
        });
        out[start..].copy_from_slice(&sorted[..len]);
    }
    out.len()
}

/// Writes the object at the end of `out`, whose members are `members[first..]`, in order of name.
fn write_sorted(out: &[u8], members: &mut Vec<u32>, first: usize, mut write: impl FnMut(&[u8])) {
    // The order is worked out in the spare room of `members`, which saves an allocation.
    let count = members.len() - first;
    members.push(out.len() as u32);
    members.extend(0..count as u32);
    let (starts, order) = members[first..].split_at_mut(count + 1);
    let by_name = |a: &u32, b: &u32| compare_names(out, starts[*a as usize], starts[*b as usize]);
    if count <= MAX_STABLE_SORT {
        order.sort_by(by_name);
    } else {
        order.sort_unstable_by(by_name);
        order.chunk_by_mut(|a, b| by_name(a, b).is_eq()).for_each(<[u32]>::sort_unstable);
    }
    for (position, &index) in order.iter().enumerate() {
        let (start, next) = (starts[index as usize], starts[index as usize + 1]);
        write(&[if position == 0 { b'{' } else { b',' }]);
        write(&out[start as usize..next as usize - 1]);
    }
    write(b"}");
}

/// Compares the names of the members at two offsets, each up to and with its [`STRING_END`].
#[inline(always)]
fn compare_names(out: &[u8], a: u32, b: u32) -> Ordering {
    let (mut a, mut b) = (&out[a as usize + 1..], &out[b as usize + 1..]);
    while let (Some((word, rest_a)), Some((other, rest_b))) =
        (a.split_first_chunk::<8>(), b.split_first_chunk::<8>())
    {
        let (word, other) = (u64::from_le_bytes(*word), u64::from_le_bytes(*other));
        let deciding = (word ^ other) | bytes_equal(word, STRING_END);
        if deciding != 0 {
            let index = deciding.trailing_zeros() as usize / 8;
            return a[index].cmp(&b[index]);
        }
        (a, b) = (rest_a, rest_b);
    }
    let deciding = a.iter().zip(b).find(|&(a, b)| a != b || *a == STRING_END);
    deciding.map_or(Ordering::Equal, |(a, b)| a.cmp(b))
}
