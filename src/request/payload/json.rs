//! One spelling for each JSON document, made in a single pass.
//!
//! JSON libraries round numbers and drop repeated names, which would make different requests
//! equal. This scanner keeps both. Its output is compact JSON, except that:
//!
//! - a string is unescaped, and ends with [`STRING_END`];
//! - members are sorted by name, and those of one name keep their order;
//! - a long object is replaced by its hash, so the objects around it never move its bytes again.

use std::cmp::Ordering;

use sha2::{Digest, Sha256};

/// UTF-8 never holds this byte, so nothing inside a string needs an escape.
const STRING_END: u8 = 0xFF;
/// Bounds the recursion. `serde_json` gives up one level sooner.
const MAX_DEPTH: usize = 128;
/// The length of `"":0,`.
const SHORTEST_MEMBER: usize = 5;
/// Stands before the hash of a long object.
const HASHED: u8 = b'#';
/// An object whose output is longer than this is replaced by its hash.
const MAX_INLINE_OBJECT: usize = 512;
/// A stable sort needs a second buffer, so more members than this are sorted in place.
const MAX_STABLE_SORT: usize = 1024;

/// The canonical form of `body`, or `None` if it is not JSON.
pub(super) fn canonical(body: &[u8]) -> Option<Vec<u8>> {
    str::from_utf8(body).ok()?;
    // Room for the most members there can be and for their order, so it is not copied to grow.
    let members = Vec::with_capacity(2 * (body.len() / SHORTEST_MEMBER + 1));
    let mut scanner = Scanner { body, at: 0, out: body.to_vec(), written: 0, run: 0, members };
    scanner.value(0)?;
    if scanner.token().is_some() {
        return None;
    }
    scanner.skip(0);
    scanner.out.truncate(scanner.written);
    Some(scanner.out)
}

/// Edits a copy of the body in place, which works since the output is never longer. The output so
/// far is `out[..written]`, then `out[run..at]`: text that needs no change moves a run at a time.
struct Scanner<'a> {
    body: &'a [u8],
    at: usize,
    out: Vec<u8>,
    written: usize,
    run: usize,
    /// Where in the output each member of the open objects starts.
    members: Vec<u32>,
}

impl Scanner<'_> {
    fn output_len(&self) -> usize {
        self.written + (self.at - self.run)
    }

    /// Ends the run, and leaves the next `len` bytes out of the output.
    #[inline]
    fn skip(&mut self, len: usize) {
        if self.written != self.run && self.run != self.at {
            self.out.copy_within(self.run..self.at, self.written);
        }
        self.written = self.output_len();
        self.at += len;
        self.run = self.at;
    }

    /// Skips whitespace, and gives the next byte without taking it.
    #[inline(always)]
    fn token(&mut self) -> Option<u8> {
        match *self.body.get(self.at)? {
            ..=b' ' => self.token_after_whitespace(),
            byte => Some(byte),
        }
    }

    #[inline(never)]
    fn token_after_whitespace(&mut self) -> Option<u8> {
        let rest = self.body[self.at..].iter();
        self.skip(rest.take_while(|byte| matches!(byte, b' ' | b'\t' | b'\n' | b'\r')).count());
        self.body.get(self.at).copied()
    }

    /// Takes the next token if it is `byte`.
    #[inline(always)]
    fn accept(&mut self, byte: u8) -> bool {
        let found = self.token() == Some(byte);
        if found {
            self.at += 1;
        }
        found
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Option<()> {
        self.accept(byte).then_some(())
    }

    #[inline(always)]
    fn value(&mut self, depth: usize) -> Option<()> {
        match self.token()? {
            b'"' => self.string(),
            b'{' if depth < MAX_DEPTH => self.object(depth + 1),
            b'[' if depth < MAX_DEPTH => self.array(depth + 1),
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            b'n' => self.word(b"null"),
            _ => number_len(&self.body[self.at..]).map(|len| self.at += len),
        }
    }

    #[inline]
    fn word(&mut self, word: &[u8]) -> Option<()> {
        self.body[self.at..].starts_with(word).then(|| self.at += word.len())
    }

    #[inline(always)]
    fn string(&mut self) -> Option<()> {
        self.expect(b'"')?;
        loop {
            self.at += plain_len(&self.body[self.at..]);
            match self.body.get(self.at)? {
                b'"' => {
                    self.out[self.at] = STRING_END;
                    self.at += 1;
                    return Some(());
                }
                b'\\' => self.escapes()?,
                _ => return None,
            }
        }
    }

    #[inline(never)]
    fn escapes(&mut self) -> Option<()> {
        while let [b'\\', escape @ ..] = &self.body[self.at..] {
            let (character, rest) = unescape(escape)?;
            self.skip(1 + escape.len() - rest.len());
            self.written += character.encode_utf8(&mut self.out[self.written..]).len();
        }
        Some(())
    }

    fn array(&mut self, depth: usize) -> Option<()> {
        self.expect(b'[')?;
        if self.accept(b']') {
            return Some(());
        }
        loop {
            self.value(depth)?;
            if !self.accept(b',') {
                return self.expect(b']');
            }
        }
    }

    fn object(&mut self, depth: usize) -> Option<()> {
        let (start, first) = (self.output_len(), self.members.len());
        self.expect(b'{')?;
        if self.accept(b'}') {
            return Some(());
        }
        loop {
            self.members.push(self.output_len() as u32);
            self.string()?;
            self.expect(b':')?;
            self.value(depth)?;
            if !self.accept(b',') {
                break;
            }
        }
        self.expect(b'}')?;
        self.skip(0);
        self.written =
            finish_object(&mut self.out[..self.written], start, &mut self.members, first);
        self.members.truncate(first);
        Some(())
    }
}

/// Sorts, and if it is long hashes, the object `out[start..]`, whose members start at
/// `members[first..]`. Returns where it now ends.
// Not inlined, to keep its buffer out of the recursion's stack frames.
#[inline(never)]
fn finish_object(out: &mut [u8], start: usize, members: &mut Vec<u32>, first: usize) -> usize {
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

/// How many bytes of `text` come before a quote, a backslash or a control character.
#[inline(always)]
fn plain_len(text: &[u8]) -> usize {
    let (words, tail) = text.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let special = bytes_equal(word, b'"') | bytes_equal(word, b'\\') | bytes_below(word, b' ');
        if special != 0 {
            return index * 8 + special.trailing_zeros() as usize / 8;
        }
    }
    words.len() * 8 + tail.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..b' ')).count()
}

/// A mask whose lowest set bit is in the lowest byte of `word` that is below `limit`.
#[inline]
fn bytes_below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(u64::from_le_bytes([limit; 8])) & !word & u64::from_le_bytes([0x80; 8])
}

#[inline]
fn bytes_equal(word: u64, byte: u8) -> u64 {
    bytes_below(word ^ u64::from_le_bytes([byte; 8]), 1)
}

/// The length of the number at the start of `text`.
#[inline(always)]
fn number_len(text: &[u8]) -> Option<usize> {
    let after_digits = |from: usize| {
        let count = text[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    let mut len = usize::from(text.first() == Some(&b'-'));
    len = if text.get(len) == Some(&b'0') { len + 1 } else { after_digits(len)? };
    if text.get(len) == Some(&b'.') {
        len = after_digits(len + 1)?;
    }
    if let Some(b'e' | b'E') = text.get(len) {
        let sign = usize::from(matches!(text.get(len + 1), Some(b'+' | b'-')));
        len = after_digits(len + 1 + sign)?;
    }
    Some(len)
}

/// Reads what follows a backslash. A lone surrogate is no character, and gives `None`.
#[inline]
fn unescape(text: &[u8]) -> Option<(char, &[u8])> {
    let (&letter, rest) = text.split_first()?;
    let character = match letter {
        b'"' | b'\\' | b'/' => char::from(letter),
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        b'u' => {
            let (high, rest) = code_unit(rest)?;
            if let Some(character) = char::from_u32(high.into()) {
                return Some((character, rest));
            }
            let (low, rest) = code_unit(rest.strip_prefix(b"\\u")?)?;
            return Some((char::decode_utf16([high, low]).next()?.ok()?, rest));
        }
        _ => return None,
    };
    Some((character, rest))
}

#[inline]
fn code_unit(text: &[u8]) -> Option<(u16, &[u8])> {
    let (digits, rest) = text.split_first_chunk::<4>()?;
    let mut unit = [0; 2];
    hex::decode_to_slice(digits, &mut unit).ok()?;
    Some((u16::from_be_bytes(unit), rest))
}
