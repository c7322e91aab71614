//! Large bodies over HTTP on loopback. The clients keep none, so the memory is the server's.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::post;
use axum::serve::ListenerExt;
use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_buf, sink};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tower_once::store::{MemoryStore, RedisStore};
use tower_once::{OnceLayer, Scope};

const LOAD: Duration = Duration::from_secs(6);
const DOWNLOADS: usize = 200;
const SMALL_CLIENTS: usize = 8;
const UPLOADS: usize = 500;
static UPLOAD: [u8; 2 << 20] = [0; 2 << 20];

struct Client(BufReader<TcpStream>);

impl Client {
    async fn connect(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self(BufReader::with_capacity(64 << 10, socket))
    }

    /// Declares `length` bytes, and sends `body`.
    async fn send(&mut self, path: &str, kind: &str, length: usize, body: &[u8]) -> io::Result<()> {
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: shop\r\ncontent-type: {kind}\r\n\
             content-length: {length}\r\nidempotency-key: {}\r\n\r\n",
            rand::random::<u128>()
        );
        self.0.write_all(head.as_bytes()).await?;
        self.0.write_all(body).await
    }

    /// Reads a response, and gives its status.
    async fn receive(&mut self) -> io::Result<u16> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut head).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        copy_buf(&mut (&mut self.0).take(length.unwrap().parse().unwrap()), &mut sink()).await?;
        Ok(head[9..12].parse().unwrap())
    }
}

async fn serve(layer: Option<OnceLayer>) -> SocketAddr {
    let mut app = Router::new()
        .route("/small", post(async || "booked"))
        .route("/large", post(async || vec![b'x'; 1_000_000]))
        .route("/upload", post(async |body: Bytes| body.len().to_string()));
    if let Some(layer) = layer {
        app = app.layer(layer);
    }
    // The usual backlog of 128 would turn connections away.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(1024).unwrap();
    let address = listener.local_addr().unwrap();
    let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

fn in_memory() -> OnceLayer {
    OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap()
}

/// The most that this process has had resident.
fn peak_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

/// Small requests beside 200 connections with responses of 1 MB. The control has no layer.
pub async fn large_responses(is_layered: bool) -> String {
    let redis = testbed::Redis::start().await;
    let store = RedisStore::connect(redis.url()).await.unwrap();
    // The short retention bounds what the server holds.
    let once = OnceLayer::builder(store, Scope::shared()).retention(Duration::from_secs(1));
    let address = serve(is_layered.then(|| once.build().unwrap())).await;
    let end = Instant::now() + LOAD;
    let converse = |path| async move {
        let (mut client, mut answers) = (Client::connect(address).await, Vec::new());
        while Instant::now() < end {
            let start = Instant::now();
            client.send(path, "text/plain", 0, &[]).await.unwrap();
            let status = client.receive().await.unwrap();
            answers.push((start.elapsed(), status));
            sleep(Duration::from_millis(10)).await;
        }
        answers
    };
    let large: JoinSet<_> = (0..DOWNLOADS).map(|_| converse("/large")).collect();
    let small: JoinSet<_> = (0..SMALL_CLIENTS).map(|_| converse("/small")).collect();
    let (large, mut small) = (large.join_all().await.concat(), small.join_all().await.concat());
    small.sort();
    let refused = |all: &[(Duration, u16)]| all.iter().filter(|(_, status)| *status != 200).count();
    format!(
        "small: p99 {:.0?}, {} of {} refused; large: {} of {} refused; {:.0} MiB resident",
        small[small.len() * 99 / 100].0,
        refused(&small),
        small.len(),
        refused(&large),
        large.len(),
        peak_mib()
    )
}

/// 500 uploads of 2 MiB that never send their last byte. In the control the handler buffers them.
pub async fn stalled_uploads(is_layered: bool) -> String {
    let address = serve(is_layered.then(in_memory)).await;
    let upload = || async move {
        let (mut client, start) = (Client::connect(address).await, Instant::now());
        let answer = timeout(LOAD, async {
            // A server that refuses an upload may hang up in the middle of it.
            let _ = client.send("/upload", "text/plain", UPLOAD.len(), &UPLOAD[1..]).await;
            client.receive().await.ok()
        });
        let status = answer.await.ok()?;
        assert!(status.is_none_or(|status| status == 503));
        Some(start.elapsed())
    };
    let uploads: JoinSet<_> = (0..UPLOADS).map(|_| upload()).collect();
    let refused = Vec::from_iter(uploads.join_all().await.into_iter().flatten());
    let slowest = refused.iter().max().copied().unwrap_or_default();
    format!("{} refused, within {slowest:.0?}; {:.0} MiB resident", refused.len(), peak_mib())
}

/// One part whose header has 2 MB of parameters. The control has no layer.
pub async fn multipart_header(is_layered: bool) -> String {
    let mut client = Client::connect(serve(is_layered.then(in_memory)).await).await;
    let mut body = String::with_capacity(UPLOAD.len());
    body.push_str("--X\r\nContent-Disposition: form-data; name=f");
    body.extend(std::iter::repeat_n(";a=b", 500_000));
    body.push_str("\r\n\r\nx\r\n--X--\r\n");
    let mut submit = async |body: &str, status: u16| {
        let kind = "multipart/form-data; boundary=X";
        client.send("/upload", kind, body.len(), body.as_bytes()).await.unwrap();
        assert_eq!(client.receive().await.unwrap(), status);
        peak_mib()
    };
    let before = submit("--X--\r\n", 200).await;
    let added = submit(&body, if is_layered { 400 } else { 200 }).await - before;
    let ratio = added * f64::from(1 << 20) / body.len() as f64;
    format!("{added:.1} MiB more resident, which is {ratio:.1} times the body")
}
