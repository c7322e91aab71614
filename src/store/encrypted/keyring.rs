//! The user's keys, and the keys that are derived from them.

use std::fmt;
use std::sync::Arc;

use aes_siv::siv::Aes256Siv;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::RecordId;

/// The key that encrypts records, and other keys that only decrypt them. See
/// [`encrypt`](crate::OnceBuilder::encrypt).
///
/// Needs the feature `encryption`.
///
/// To change keys, deploy twice, so that every instance can read what any other writes:
///
/// ```
/// # use tower_once::Keyring;
/// # let (old, new) = (rand::random(), rand::random());
/// let first_deploy = Keyring::new(old).also_reading(new);
/// let second_deploy = Keyring::new(new).also_reading(old);
/// ```
#[derive(Clone)]
pub struct Keyring(Arc<Keys>);

#[derive(Clone)]
struct Keys {
    /// Never empty. The first encrypts, and all of them decrypt.
    for_values: Vec<[u8; 64]>,
    for_ids: [u8; 32],
}

impl Keyring {
    /// Encrypts and decrypts with `key`, which must be 32 random bytes and not a password.
    pub fn new(key: [u8; 32]) -> Self {
        let for_ids = hmac(&key, b"tower-once id");
        Self(Arc::new(Keys { for_values: vec![cipher_key(&key)], for_ids }))
    }

    /// Also decrypts records that were encrypted with `key`. Call it once for each such key, and
    /// keep a key until the last of its records has expired.
    #[must_use]
    pub fn also_reading(mut self, key: [u8; 32]) -> Self {
        Arc::make_mut(&mut self.0).for_values.push(cipher_key(&key));
        self
    }

    /// An id from which nobody without the key can test a guess at what `id` was made of.
    pub(crate) fn hide(&self, id: RecordId) -> RecordId {
        RecordId::from_bytes(hmac(&self.0.for_ids, id.as_bytes()))
    }

    pub(super) fn sealer(&self) -> Aes256Siv {
        Aes256Siv::new((&self.0.for_values[0]).into())
    }

    pub(super) fn openers(&self) -> impl Iterator<Item = Aes256Siv> {
        self.0.for_values.iter().map(|key| Aes256Siv::new(key.into()))
    }
}

fn cipher_key(key: &[u8; 32]) -> [u8; 64] {
    let mut derived = [0; 64];
    derived[..32].copy_from_slice(&hmac(key, b"tower-once seal 1"));
    derived[32..].copy_from_slice(&hmac(key, b"tower-once seal 2"));
    derived
}

fn hmac(key: &[u8; 32], message: &[u8]) -> [u8; 32] {
    // HMAC pads a short key with zeros in the same way, and this constructor cannot fail.
    let mut block = [0; 64];
    block[..32].copy_from_slice(key);
    Hmac::<Sha256>::new(&block.into()).chain_update(message).finalize().into_bytes().into()
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyring").field("keys", &self.0.for_values.len()).finish_non_exhaustive()
    }
}
