//! A proxy that makes a real server answer as a hosted one is documented to.

use std::net::Ipv4Addr;
use std::sync::Arc;

use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::tcp::OwnedReadHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

/// What a [`Host`] does with one command.
#[derive(Clone, Copy, Debug)]
pub enum Treatment {
    /// The server gets it.
    Pass,
    /// The client gets this error instead, such as `ERR Out of memory`.
    Refuse(&'static str),
    /// The client gets this text instead.
    Answer(&'static str),
    /// The connection is closed.
    HangUp,
}

type Rule = dyn Fn(&[String]) -> Treatment + Send + Sync;

/// Stands in front of a server on 127.0.0.1, until it is dropped.
#[derive(Debug)]
pub struct Host {
    port: u16,
    acceptor: JoinHandle<()>,
}

impl Host {
    /// Starts a proxy to this port. `rule` is given the words of each command.
    pub async fn start(
        upstream: u16,
        rule: impl Fn(&[String]) -> Treatment + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a free port");
        let port = listener.local_addr().expect("a listener has an address").port();
        let rule: Arc<Rule> = Arc::new(rule);
        let acceptor = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(serve(client, upstream, Arc::clone(&rule)));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { port, acceptor }
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its `redis://` URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.acceptor.abort();
    }
}

async fn serve(client: TcpStream, upstream: u16, rule: Arc<Rule>) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, upstream)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, mut to_client) = client.into_split();
    let (mut from_server, mut to_server) = server.into_split();
    let mut from_client = BufReader::new(from_client);
    let requests = async {
        loop {
            let words = read_command(&mut from_client).await?;
            let text: Vec<_> =
                words.iter().map(|word| String::from_utf8_lossy(word).into()).collect();
            let packed = match rule(&text) {
                Treatment::Pass => redis::pack_command(&words),
                Treatment::Refuse(error) => echo("return {err = ARGV[1]}", error),
                Treatment::Answer(text) => echo("return ARGV[1]", text),
                Treatment::HangUp => return Ok(()),
            };
            to_server.write_all(&packed).await?;
        }
    };
    tokio::select! {
        ended = requests => ended,
        ended = io::copy(&mut from_server, &mut to_client) => ended.map(drop),
    }
}

/// The server gives the reply, so that all of them stay in order.
fn echo(script: &str, text: &str) -> Vec<u8> {
    redis::cmd("EVAL").arg((script, 0, text)).get_packed_command()
}

async fn read_command(client: &mut BufReader<OwnedReadHalf>) -> io::Result<Vec<Vec<u8>>> {
    let mut words = Vec::new();
    for _ in 0..read_length(client).await? {
        let length = read_length(client).await?;
        let mut word = vec![0; length + "\r\n".len()];
        client.read_exact(&mut word).await?;
        word.truncate(length);
        words.push(word);
    }
    Ok(words)
}

async fn read_length(client: &mut BufReader<OwnedReadHalf>) -> io::Result<usize> {
    let mut line = String::new();
    client.read_line(&mut line).await?;
    line.trim_start_matches(['*', '$']).trim_end().parse().map_err(io::Error::other)
}
