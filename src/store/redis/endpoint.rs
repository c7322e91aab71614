//! A server's address and credentials, and how to open a connection to it.

use std::fmt;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::BoxFuture;
use redis::aio::{AsyncStream, MultiplexedConnection};
use redis::{AsyncConnectionConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo};
use tokio::net::TcpStream;

use super::credentials::{CredentialSource, RedisCredentials};
use super::failure::{refused, refused_by, unfit};
#[cfg(feature = "redis-tls")]
use super::tls::Tls;
use crate::store::StoreError;

/// Commands that can wait to be written to one connection before their callers have to.
const QUEUE: usize = 1024;

/// Moves a connection's bytes. It ends when the connection closes, and dropping it fails every
/// command in flight.
pub(super) type SocketDriver = BoxFuture<'static, ()>;

/// Shows as its address alone, never with its credentials.
#[derive(Clone)]
pub(super) struct Endpoint {
    address: Address,
    login: RedisConnectionInfo,
    /// Takes the place of the user and password of `login`.
    source: Option<Arc<CredentialSource>>,
    /// A name that the server's certificate may have instead of its IP address.
    #[cfg(feature = "redis-tls")]
    alias: Option<String>,
    #[cfg(feature = "redis-tls")]
    tls: Option<tokio_rustls::TlsConnector>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Address {
    Tcp(String, u16),
    #[cfg(unix)]
    Unix(std::path::PathBuf),
}

/// One of the primaries that hold a store's records.
#[derive(Clone)]
pub(super) enum RedisShard {
    /// The only one or, on a cluster's connection, the one that the command leads to.
    Any,
    /// A cluster's node, by its first slot and its address.
    #[cfg(feature = "redis-cluster")]
    Of(u16, Address),
}

#[cfg(feature = "redis-cluster")]
impl Address {
    pub(super) fn host(&self) -> Option<&str> {
        match self {
            Self::Tcp(host, _) => Some(host),
            #[cfg(unix)]
            Self::Unix(_) => None,
        }
    }
}

impl Endpoint {
    pub(super) fn parse(
        url: &str,
        #[cfg(feature = "redis-tls")] tls: &Tls,
    ) -> Result<Self, StoreError> {
        let url = url.trim();
        let secure = ["rediss:", "valkeys:"].iter().any(|scheme| {
            url.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme))
        });
        if secure && cfg!(not(feature = "redis-tls")) {
            return Err(refused("a rediss:// URL needs the redis-tls feature of tower-once"));
        }
        let hint = "the Redis URL is not valid; write redis://user:password@host:port/database, \
                    with the password percent-encoded";
        let info = url.into_connection_info().map_err(|error| refused_by(hint, error))?;
        let login = info.redis_settings().clone().set_skip_set_lib_name();
        let address = match info.addr() {
            #[cfg(unix)]
            ConnectionAddr::Unix(path) => Address::Unix(path.clone()),
            // A raw `#` or `?` in a password makes its start read as the address, which is logged.
            _ if url.split_once(['#', '?']).is_some_and(|(_, rest)| rest.contains('@')) => {
                return Err(refused(hint));
            }
            ConnectionAddr::TcpTls { insecure: true, .. } => {
                return Err(refused("#insecure is not supported; give the server's CA to tls_ca"));
            }
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Address::Tcp(host.clone(), *port)
            }
            _ => return Err(refused("this system does not support the Redis URL's scheme")),
        };
        Ok(Self {
            address,
            login,
            source: None,
            #[cfg(feature = "redis-tls")]
            alias: None,
            #[cfg(feature = "redis-tls")]
            tls: secure.then(|| tls.connector()).transpose()?,
        })
    }

    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) fn address(&self) -> &Address {
        &self.address
    }

    /// Another server, with the same credentials, database and TLS.
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) fn at(&self, address: Address) -> Self {
        Self { address, ..self.clone() }
    }

    #[cfg(feature = "redis-tls")]
    pub(super) fn is_secure(&self) -> bool {
        self.tls.is_some()
    }

    /// Whether the two differ in nothing but their address.
    #[cfg(feature = "redis-cluster")]
    pub(super) fn logs_in_as(&self, other: &Self) -> bool {
        #[cfg(feature = "redis-tls")]
        if self.is_secure() != other.is_secure() {
            return false;
        }
        let [ours, theirs] = [&self.login, &other.login]
            .map(|login| (login.username(), login.password(), login.db()));
        ours == theirs
    }

    /// Accepts a certificate for the first host name among `seeds` from a node that is known by its
    /// IP address, which is how Azure and Redis Enterprise announce theirs.
    #[cfg(all(feature = "redis-cluster", feature = "redis-tls"))]
    pub(super) fn named_as(self, seeds: &[Self]) -> Self {
        let mut hosts = seeds.iter().filter_map(|seed| seed.address.host());
        Self { alias: hosts.find(|host| !is_ip_address(host)).map(str::to_owned), ..self }
    }

    pub(super) fn with_credentials(
        self,
        source: Option<Arc<CredentialSource>>,
    ) -> Result<Self, StoreError> {
        if source.is_some() && self.login.password().is_some() {
            return Err(refused(
                "give the Redis password either in the URL or through credentials(), not in both",
            ));
        }
        Ok(Self { source, ..self })
    }

    /// What the application's function gives, if there is one.
    pub(super) async fn credentials(&self) -> Result<Option<RedisCredentials>, StoreError> {
        match &self.source {
            Some(source) => source.get().await.map(Some),
            None => Ok(None),
        }
    }

    fn login(&self, credentials: Option<&RedisCredentials>) -> RedisConnectionInfo {
        let Some(RedisCredentials { user, password, .. }) = credentials else {
            return self.login.clone();
        };
        let login = RedisConnectionInfo::default().set_skip_set_lib_name().set_password(password);
        let login = login.set_db(self.login.db()).set_protocol(self.login.protocol());
        user.iter().fold(login, RedisConnectionInfo::set_username)
    }

    /// Connects and logs in.
    pub(super) async fn dial(
        &self,
        credentials: Option<&RedisCredentials>,
    ) -> Result<(MultiplexedConnection, SocketDriver), StoreError> {
        let unreachable = || format!("cannot connect to Redis at {self}");
        let stream = self.open().await.map_err(|error| refused_by(unreachable(), error))?;
        let config =
            AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(QUEUE);
        match MultiplexedConnection::new_with_config(&self.login(credentials), stream, config).await
        {
            Ok((connection, driver)) => Ok((connection, Box::pin(in_batches(driver)))),
            Err(error) if error.is_io_error() => Err(refused_by(unreachable(), error)),
            // The server's own words are left out: they can quote the password.
            Err(error) => Err(unfit(format!(
                "Redis at {self} rejected the user, password or database ({})",
                error.category()
            ))),
        }
    }

    async fn open(&self) -> io::Result<Box<dyn AsyncStream + Send + Unpin>> {
        match &self.address {
            Address::Tcp(host, port) => {
                let connect = || async {
                    let stream = TcpStream::connect((host.as_str(), *port)).await?;
                    stream.set_nodelay(true).map(|()| stream)
                };
                #[cfg(feature = "redis-tls")]
                if let Some(tls) = &self.tls {
                    let secure = |name: String| async {
                        let name = name.try_into().map_err(io::Error::other)?;
                        tls.connect(name, connect().await?).await
                    };
                    let alias = self.alias.clone().filter(|_| is_ip_address(host));
                    return Ok(Box::new(match (secure(host.clone()).await, alias) {
                        (Err(error), Some(alias)) if error.kind() == io::ErrorKind::InvalidData => {
                            secure(alias).await?
                        }
                        (stream, _) => stream?,
                    }));
                }
                Ok(Box::new(connect().await?))
            }
            #[cfg(unix)]
            Address::Unix(path) => Ok(Box::new(tokio::net::UnixStream::connect(path).await?)),
        }
    }
}

#[cfg(feature = "redis-tls")]
fn is_ip_address(host: &str) -> bool {
    host.parse::<std::net::IpAddr>().is_ok()
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            #[cfg(unix)]
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

/// Lets the tasks that are ready run before each turn of `driver`, so that their commands share one
/// write. Woken by a command, it would otherwise run next and send that one alone. With no other
/// task ready, nothing waits.
async fn in_batches(driver: impl Future<Output = ()>) {
    let (mut driver, mut gives_way) = (pin!(driver), true);
    poll_fn(|cx| {
        gives_way = !gives_way;
        if gives_way {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        driver.as_mut().poll(cx)
    })
    .await;
}
