//! A certificate authority made for one test, and a Redis server that it vouches for.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use super::Redis;
use super::server::lasting_port;

/// A certificate authority that no system trusts.
#[derive(Debug)]
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    /// Makes one with a new key.
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "testbed authority");
        let key = KeyPair::generate().expect("a key can be made");
        Self(CertifiedIssuer::self_signed(params, key).expect("the key signs"))
    }

    /// Its own certificate, in PEM form.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for this host name or address, and its private key, in PEM form.
    pub fn issue(&self, name: &str) -> (String, String) {
        let key = KeyPair::generate().expect("a key can be made");
        let params = CertificateParams::new([name.to_owned()]).expect("the name is valid");
        (params.signed_by(&key, &self.0).expect("the key signs").pem(), key.serialize_pem())
    }
}

/// A Redis server with a second port that speaks TLS.
#[derive(Debug)]
pub struct TlsRedis {
    /// The server, by its plain port.
    pub redis: Redis,
    /// The `rediss://` URL of its other port.
    pub url: String,
    _files: TempDir,
}

impl TlsRedis {
    /// Starts a server with a certificate for `name`, and more arguments. Unless those say
    /// `--tls-auth-clients no`, it asks clients for a certificate of the same authority.
    pub async fn start(authority: &Authority, name: &str, args: &[&str]) -> Self {
        let files = TempDir::new().expect("a temporary folder can be made");
        let (certificate, key) = authority.issue(name);
        let port = lasting_port();
        let mut config = format!("tls-port {port}\n");
        for (setting, pem) in [("ca-cert", authority.pem()), ("cert", certificate), ("key", key)] {
            let path = files.path().join(setting);
            fs::write(&path, pem).expect("the folder is writable");
            config += &format!("tls-{setting}-file {path:?}\n");
        }
        let redis = Redis::start_from(&config, args).await;
        Self { redis, url: format!("rediss://127.0.0.1:{port}"), _files: files }
    }
}
