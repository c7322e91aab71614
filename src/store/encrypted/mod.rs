//! Encrypting what is stored. It happens beneath the engine, which sees only plain values.

mod format;
mod keyring;
mod store;

pub use self::keyring::Keyring;
pub(crate) use self::store::EncryptedStore;
