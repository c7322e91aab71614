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
    pub(super) fn hash_into(self, hasher: &mut Sha256) {
        let Self { text, mut spans } = self;
        let name = |span: &Span| &text[span.name as usize..span.value as usize];
        spans.sort_by(|a, b| name(a).cmp(name(b)));
        hash_number(hasher, spans.len());
        for span in &spans {
            hash_framed(hasher, name(span));
            hash_framed(hasher, &text[span.value as usize..span.end as usize]);
        }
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
