//! A server's address and credentials, and how to open a connection to it.

use std::fmt;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;

use futures_util::future::BoxFuture;
use redis::aio::{AsyncStream, MultiplexedConnection};
use redis::{AsyncConnectionConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo};
use tokio::net::TcpStream;

use super::failure::{refused, refused_by};
#[cfg(feature = "redis-tls")]
use super::tls::Tls;
use crate::store::StoreError;

/// Commands that can wait to be written to one connection before their callers have to.
const QUEUE: usize = 1024;

/// Moves a connection's bytes. It ends when the connection closes, and dropping it fails every
/// command in flight.
pub(super) type Driver = BoxFuture<'static, ()>;

/// Shows as its address alone, never with its credentials.
#[derive(Clone)]
pub(super) struct Endpoint {
    address: Address,
    login: RedisConnectionInfo,
    #[cfg(feature = "redis-tls")]
    tls: Option<tokio_rustls::TlsConnector>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Address {
    Tcp(String, u16),
    #[cfg(unix)]
    Unix(std::path::PathBuf),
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

    /// Connects and logs in.
    pub(super) async fn dial(&self) -> Result<(MultiplexedConnection, Driver), StoreError> {
        let unreachable = || format!("cannot connect to Redis at {self}");
        let stream = self.open().await.map_err(|error| refused_by(unreachable(), error))?;
        let config =
            AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(QUEUE);
        match MultiplexedConnection::new_with_config(&self.login, stream, config).await {
            Ok((connection, driver)) => Ok((connection, Box::pin(in_batches(driver)))),
            Err(error) if error.is_io_error() => Err(refused_by(unreachable(), error)),
            // The server's own words are left out: they can quote the password.
            Err(error) => Err(refused(format!(
                "Redis at {self} turned down the user, password or database in the URL ({})",
                error.category()
            ))),
        }
    }

    async fn open(&self) -> io::Result<Box<dyn Stream>> {
        match &self.address {
            Address::Tcp(host, port) => {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                #[cfg(feature = "redis-tls")]
                if let Some(tls) = &self.tls {
                    let name = host.clone().try_into().map_err(io::Error::other)?;
                    return Ok(Box::new(tls.connect(name, stream).await?));
                }
                Ok(Box::new(stream))
            }
            #[cfg(unix)]
            Address::Unix(path) => Ok(Box::new(tokio::net::UnixStream::connect(path).await?)),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.address {
            Address::Tcp(host, port) => write!(f, "{host}:{port}"),
            #[cfg(unix)]
            Address::Unix(path) => path.display().fmt(f),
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

trait Stream: AsyncStream + Send + Unpin {}

impl<S: AsyncStream + Send + Unpin> Stream for S {}
