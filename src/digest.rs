//! SHA-256 over a list of fields.

use sha2::{Digest as _, Sha256};

pub(crate) type Digest = [u8; 32];

/// Each field follows its length, so that no two lists hash the same bytes.
pub(crate) fn of_fields<'a>(fields: impl IntoIterator<Item = &'a [u8]>) -> Digest {
    let mut hasher = Sha256::new();
    for field in fields {
        hasher.update(u32::try_from(field.len()).unwrap_or(u32::MAX).to_be_bytes());
        hasher.update(field);
    }
    hasher.finalize().into()
}
