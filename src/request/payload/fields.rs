//! A list of named values, hashed so that only the order within one name counts.

use sha2::{Digest, Sha256};

/// Names and values, in one buffer so that a field costs no allocation.
#[derive(Default)]
pub(super) struct Fields {
    text: Vec<u8>,
    spans: Vec<Span>,
}

/// Where a field's name and value lie in the buffer.
struct Span {
    name: u32,
    value: u32,
    end: u32,
}

impl Fields {
    pub(super) fn push(&mut self, name: &[u8], value: &[u8]) {
        self.push_with(|text| text.extend_from_slice(name), |text| text.extend_from_slice(value));
    }

    /// Adds a field whose name and value are appended to the buffer by two functions.
    pub(super) fn push_with(
        &mut self,
        write_name: impl FnOnce(&mut Vec<u8>),
        write_value: impl FnOnce(&mut Vec<u8>),
    ) {
        let name = self.text.len() as u32;
        write_name(&mut self.text);
        let value = self.text.len() as u32;
        write_value(&mut self.text);
        self.spans.push(Span { name, value, end: self.text.len() as u32 });
    }

    /// Hashes the count, then each name and value, sorted by name.
    pub(super) fn hash_into(mut self, hasher: &mut Sha256) -> Self {
        let Self { text, spans } = &mut self;
        spans.sort_by(|a, b| a.name(text).cmp(b.name(text)));
        hash_number(hasher, spans.len());
        for span in &*spans {
            hash_framed(hasher, span.name(text));
            hash_framed(hasher, &text[span.value as usize..span.end as usize]);
        }
        self
    }

    /// Adds to `order` what sorting has lost, if a name is repeated. Where other fields stand
    /// between its values, as in `id=1&gift=on&id=2`, the order says which belong together.
    pub(super) fn hash_order(&self, order: &mut Option<Sha256>) {
        let pairs = self.spans.array_windows();
        let mut repeats =
            pairs.filter(|[a, b]| a.name(&self.text) == b.name(&self.text)).peekable();
        if repeats.peek().is_some() {
            let is_interleaved = repeats.any(|[a, b]| a.end != b.name);
            let order = order.get_or_insert_default();
            order.update([u8::from(is_interleaved)]);
            for span in self.spans.iter().filter(|_| is_interleaved) {
                order.update(span.name.to_be_bytes());
            }
        }
    }
}

impl Span {
    fn name<'a>(&self, text: &'a [u8]) -> &'a [u8] {
        &text[self.name as usize..self.value as usize]
    }
}

/// Hashes the length of `bytes`, then `bytes`.
pub(super) fn hash_framed(hasher: &mut Sha256, bytes: &[u8]) {
    hash_number(hasher, bytes.len());
    hasher.update(bytes);
}

/// LEB128, which lets a small request fit into one SHA-256 block.
pub(super) fn hash_number(hasher: &mut Sha256, mut number: usize) {
    while number >= 0x80 {
        hasher.update([number as u8 | 0x80]);
        number >>= 7;
    }
    hasher.update([number as u8]);
}

/// The first byte that is hashed. It keeps digests that were made in different ways apart.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum HashedAs {
    Json = b'J',
    Form = b'F',
    Multipart = b'M',
    Opaque = b'O',
    Exact = b'B',
    Custom = b'C',
}

impl HashedAs {
    pub(super) fn hasher(self) -> Sha256 {
        Sha256::new_with_prefix([self as u8])
    }
}
