//! A TCP proxy that misbehaves on request.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

/// Forwards a loopback port to another, until it is dropped.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    upstream: Arc<AtomicU16>,
    faults: watch::Sender<Faults>,
    acceptor: JoinHandle<()>,
}

/// Connections are numbered as they arrive, and a fault takes those below a number.
#[derive(Clone, Copy, Debug, Default)]
struct Faults {
    accepted: u64,
    cut_below: u64,
    silent_below: u64,
    deaf_below: u64,
    held: bool,
    replies_held_on: Option<u64>,
}

impl Proxy {
    /// Starts a proxy to this port on 127.0.0.1.
    pub async fn start(upstream: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a free port");
        let port = listener.local_addr().expect("a listener has an address").port();
        let upstream = Arc::new(AtomicU16::new(upstream));
        let faults = watch::Sender::new(Faults::default());
        let acceptor = tokio::spawn(accept(listener, Arc::clone(&upstream), faults.clone()));
        Self { port, upstream, faults, acceptor }
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its `redis://` URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// How many connections it has taken so far.
    pub fn connections(&self) -> u64 {
        self.faults.borrow().accepted
    }

    /// Sends later connections to another port, as a changed DNS record does.
    pub fn point_to(&self, upstream: u16) {
        self.upstream.store(upstream, Ordering::Relaxed);
    }

    /// Closes the connections that are open now. Later ones work.
    pub fn cut(&self) {
        self.faults.send_modify(|faults| faults.cut_below = faults.accepted);
    }

    /// On the connections that are open now, passes requests and loses every reply.
    pub fn drop_replies(&self) {
        self.faults.send_modify(|faults| faults.deaf_below = faults.accepted);
    }

    /// Loses all traffic of the connections that are open now, and does not close them.
    pub fn silence(&self) {
        self.faults.send_modify(|faults| faults.silent_below = faults.accepted);
    }

    /// Delays all traffic, on later connections too, until [`release`](Self::release).
    pub fn hold(&self) {
        self.faults.send_modify(|faults| faults.held = true);
    }

    /// Delays the replies on one connection, counted from zero, until [`release`](Self::release).
    pub fn hold_replies_of(&self, connection: u64) {
        self.faults.send_modify(|faults| faults.replies_held_on = Some(connection));
    }

    /// Delivers what was held, even if its sender has hung up since.
    pub fn release(&self) {
        self.faults.send_modify(|faults| (faults.held, faults.replies_held_on) = (false, None));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.acceptor.abort();
    }
}

async fn accept(listener: TcpListener, upstream: Arc<AtomicU16>, faults: watch::Sender<Faults>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let number = faults.borrow().accepted;
        faults.send_modify(|faults| faults.accepted += 1);
        let upstream = upstream.load(Ordering::Relaxed);
        connections.spawn(forward(client, upstream, number, faults.subscribe()));
        while connections.try_join_next().is_some() {}
    }
}

async fn forward(
    mut client: TcpStream,
    upstream: u16,
    number: u64,
    mut faults: watch::Receiver<Faults>,
) -> io::Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, upstream)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let is_silent = |now: Faults| number < now.silent_below;
    let requests = pump(from_client, to_server, faults.clone(), |now| now.held, is_silent);
    let is_held = |now: Faults| now.held || now.replies_held_on == Some(number);
    let is_lost = |now: Faults| number < now.silent_below.max(now.deaf_below);
    let replies = pump(from_server, to_client, faults.clone(), is_held, is_lost);
    tokio::select! {
        biased;
        _ = faults.wait_for(|now| number < now.cut_below) => Ok(()),
        ended = async { tokio::try_join!(requests, replies) } => ended.map(drop),
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut faults: watch::Receiver<Faults>,
    is_held: impl Fn(Faults) -> bool,
    is_lost: impl Fn(Faults) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 * 1024];
    loop {
        let length = from.read(&mut buffer).await?;
        let now = *faults.wait_for(|now| !is_held(*now)).await.map_err(io::Error::other)?;
        if length == 0 {
            return to.shutdown().await;
        }
        if !is_lost(now) {
            to.write_all(&buffer[..length]).await?;
        }
    }
}
