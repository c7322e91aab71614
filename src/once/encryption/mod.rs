//! Sealing what is stored. It happens beneath the engine, which sees only plain values.

mod format;
mod keyring;
mod store;
mod transaction;

use std::sync::Arc;

pub use self::keyring::Keyring;
use self::store::SealedStore;
use super::{JobsBuilder, OnceBuilder};
use crate::engine::Shared;

impl<S> OnceBuilder<S> {
    /// Seals responses, steps, descriptions and payload digests before they reach the store.
    ///
    /// Needs the feature `encryption`.
    ///
    /// Records from before encryption still replay. One that an instance cannot open is in doubt
    /// there, and is never run again. [`to_builder`](crate::OnceLayer::to_builder) carries the
    /// keyring over, and a second call replaces it.
    ///
    /// ```
    /// # use tower_once::{Keyring, OnceBuilder};
    /// # fn set_up(builder: OnceBuilder, key: [u8; 32]) -> OnceBuilder {
    /// builder.encrypt(Keyring::new(key))
    /// # }
    /// ```
    pub fn encrypt(mut self, keyring: Keyring) -> Self {
        let store = SealedStore::new(Arc::clone(&self.options.store), keyring.clone());
        let mut shared = Shared::new(Arc::new(store));
        // Nobody else has it yet. The same tasks mean the same `drain`.
        if let Some(shared) = Arc::get_mut(&mut shared) {
            shared.tasks = Arc::clone(&self.shared.tasks);
        }
        self.shared = shared;
        self.options.keyring = Some(keyring);
        self
    }
}

impl JobsBuilder {
    /// Seals values, steps, keys and labels before they reach the store. See
    /// [`OnceBuilder::encrypt`].
    ///
    /// Needs the feature `encryption`.
    pub fn encrypt(mut self, keyring: Keyring) -> Self {
        self.once = self.once.encrypt(keyring);
        self
    }
}
