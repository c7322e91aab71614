//! The insides of JSON strings and numbers.

/// How many bytes of `text` come before a quote, a backslash or a control character.
#[inline(always)]
pub(super) fn plain_len(text: &[u8]) -> usize {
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
pub(super) fn bytes_equal(word: u64, byte: u8) -> u64 {
    bytes_below(word ^ u64::from_le_bytes([byte; 8]), 1)
}

/// The length of the number at the start of `text`.
#[inline(always)]
pub(super) fn number_len(text: &[u8]) -> Option<usize> {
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
pub(super) fn unescape(text: &[u8]) -> Option<(char, &[u8])> {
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
