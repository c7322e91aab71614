//! The commands that a server receives.

use std::net::Ipv4Addr;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;

/// A record of the commands that clients send, from [`Redis::monitor`](super::Redis::monitor).
#[derive(Debug)]
pub struct Monitor {
    port: u16,
    lines: Lines<BufReader<TcpStream>>,
}

impl Monitor {
    pub(super) async fn start(port: u16) -> Self {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.expect("Redis runs");
        stream.write_all(b"MONITOR\r\n").await.expect("Redis runs");
        let mut monitor = Self { port, lines: BufReader::new(stream).lines() };
        assert_eq!(monitor.line().await, "+OK");
        monitor
    }

    /// The names of the commands since the last call. It leaves out what scripts call, and the
    /// `PING`, `HELLO`, `INFO` and `CLIENT` with which connections are kept and opened, and the
    /// canary's heartbeat.
    pub async fn commands(&mut self) -> Vec<String> {
        super::server::run(self.port, &["ECHO", "end"]).await.expect("Redis runs");
        let mut names = Vec::new();
        loop {
            let line = self.line().await;
            let mut parts = line.split('"');
            let is_scripted = parts.next().is_some_and(|origin| origin.contains("lua]"));
            match parts.next().unwrap_or_default().to_uppercase().as_str() {
                "ECHO" => return names,
                "PING" | "HELLO" | "INFO" | "CLIENT" => {}
                _ if is_scripted || line.contains("\"once:canary:") => {}
                name => names.push(name.to_owned()),
            }
        }
    }

    async fn line(&mut self) -> String {
        self.lines.next_line().await.expect("Redis runs").expect("Redis runs")
    }
}
