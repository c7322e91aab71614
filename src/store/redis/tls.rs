//! Whom to trust, and who to be, on a `rediss://` connection.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use super::failure::{refused, refused_by};
use crate::store::StoreError;

/// PEM text, as the builder was given it.
#[derive(Clone, Default)]
pub(super) struct Tls {
    pub(super) ca: Option<Vec<u8>>,
    pub(super) identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Tls {
    pub(super) fn is_set(&self) -> bool {
        self.ca.is_some() || self.identity.is_some()
    }

    pub(super) fn connector(&self) -> Result<TlsConnector, StoreError> {
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| refused_by("the rustls provider supports no TLS version", error))?
            .with_root_certificates(self.roots()?);
        let config = match &self.identity {
            None => config.with_no_client_auth(),
            Some((chain, key)) => {
                // The parser's error is left out: it can quote a line of the key.
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| refused("tls_identity holds no private key in PEM form"))?;
                config
                    .with_client_auth_cert(certificates("tls_identity", chain)?, key)
                    .map_err(|error| refused_by("tls_identity cannot be used", error))?
            }
        };
        Ok(Arc::new(config).into())
    }

    fn roots(&self) -> Result<RootCertStore, StoreError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(pem) => certificates("tls_ca", pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err(refused(
                "there is no root certificate to trust; give the server's CA to tls_ca",
            ));
        }
        Ok(roots)
    }
}

/// The program's own provider, if it has installed one. Naming a provider avoids the panic of
/// rustls in a program that has none, or two, and leaves it free to install its own later.
fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "only for its lack of post-quantum key exchange, which an installed provider adds"
    )]
    CryptoProvider::get_default().cloned().unwrap_or_else(|| Arc::new(ring::default_provider()))
}

fn certificates(setting: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    chain.ok_or_else(|| refused(format!("{setting} holds no certificate in PEM form")))
}
