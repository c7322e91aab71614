//! The store's records, as the service's own layer and jobs would read and write them.

use std::sync::Arc;
use std::{env, iter};

use tower_once::store::Store;
use tower_once::{
    DoubtCause, Doubts, Inspection, Jobs, Keyring, OnceBuilder, OnceLayer, RecordId, Scope,
};

use crate::arguments::Place;
use crate::connect::{Backend, Eviction, PATIENCE};
use crate::failure::Failure;

pub const UNREADABLE: &str = "put the service's encryption keys in TOWER_ONCE_KEYS, or use a \
    release of this command that is as new as the service";

type EncryptionKey = [u8; 32];

pub struct Records {
    store: Arc<dyn Store>,
    pub namespace: String,
    /// Whether the store was named on the command line, and not only by the environment.
    pub has_store_options: bool,
    keys: Vec<EncryptionKey>,
    max_bytes: Option<usize>,
}

/// A record, with a layer and jobs that write to it as its service did.
///
/// They encrypt with the key that decrypted the record, or not at all if it was not encrypted. Any
/// other key could be one that the service does not have.
pub struct Opened {
    pub inspection: Inspection,
    pub layer: OnceLayer,
    pub jobs: Jobs,
    pub is_encrypted: bool,
}

impl Opened {
    pub fn is_readable(&self) -> bool {
        self.inspection.doubt.as_ref().is_none_or(|doubt| doubt.cause() != DoubtCause::Unreadable)
    }
}

impl Records {
    pub async fn open(place: &Place, max_bytes: Option<usize>) -> Result<Self, Failure> {
        let keys = encryption_keys()?;
        let store = Backend::connect(place, Eviction::Tolerated).await?.store();
        let store = store.ok_or_else(|| {
            Failure::usage("a quorum holds only locks and no submits, so only `check` applies")
        })?;
        let has_store_options = !place.store.is_empty() || place.cluster || place.tls_ca.is_some();
        Ok(Self { store, namespace: place.namespace.clone(), has_store_options, keys, max_bytes })
    }

    pub fn has_keys(&self) -> bool {
        !self.keys.is_empty()
    }

    pub fn layer_builder(&self, scope: Scope) -> OnceBuilder<Arc<dyn Store>> {
        let builder = OnceLayer::builder(Arc::clone(&self.store), scope);
        let builder = builder.namespace(&self.namespace).store_timeout(PATIENCE);
        match self.max_bytes {
            Some(bytes) => builder.max_response_body(bytes).max_step_values(bytes),
            None => builder,
        }
    }

    fn layer(&self, keyring: Option<Keyring>) -> Result<OnceLayer, Failure> {
        let builder = self.layer_builder(Scope::shared());
        Ok(keyring.into_iter().fold(builder, OnceBuilder::encrypt).build()?)
    }

    pub fn jobs(&self, keyring: Option<Keyring>) -> Result<Jobs, Failure> {
        let mut builder = Jobs::builder(Arc::clone(&self.store));
        builder = builder.namespace(&self.namespace).store_timeout(PATIENCE);
        if let Some(bytes) = self.max_bytes {
            builder = builder.max_value(bytes);
        }
        if let Some(keyring) = keyring {
            builder = builder.encrypt(keyring);
        }
        Ok(builder.build()?)
    }

    pub fn doubts(&self) -> Result<Doubts, Failure> {
        let keyring = self.keys.split_first().map(|(first, others)| {
            others.iter().fold(Keyring::new(*first), |keyring, key| keyring.also_reading(*key))
        });
        Ok(self.layer(keyring)?.doubts())
    }

    /// Reads the record with no key, and then with each key until one decrypts it.
    pub async fn read(&self, id: RecordId) -> Result<Opened, Failure> {
        let mut opened = self.read_with(id, None).await?;
        for key in &self.keys {
            if opened.is_readable() {
                break;
            }
            opened = self.read_with(id, Some(Keyring::new(*key))).await?;
        }
        Ok(opened)
    }

    async fn read_with(&self, id: RecordId, keyring: Option<Keyring>) -> Result<Opened, Failure> {
        let is_encrypted = keyring.is_some();
        let (layer, jobs) = (self.layer(keyring.clone())?, self.jobs(keyring)?);
        Ok(Opened { inspection: layer.inspect(&id).await?, layer, jobs, is_encrypted })
    }
}

/// There is no flag for these, since other users can see a command line.
fn encryption_keys() -> Result<Vec<EncryptionKey>, Failure> {
    let variable = env::var_os("TOWER_ONCE_KEYS").unwrap_or_default();
    let variable = variable.to_string_lossy();
    let words = variable.split(',').flat_map(str::split_whitespace);
    let decode = |(position, word): (u32, &str)| {
        let mut key = [0; 32];
        hex::decode_to_slice(word, &mut key).map(|()| key).map_err(|_| {
            Failure::usage(format!(
                "key {position} of TOWER_ONCE_KEYS is not 64 hexadecimal digits"
            ))
        })
    };
    iter::zip(1.., words).map(decode).collect()
}
