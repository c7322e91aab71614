//! The `orders` example, as the process that a user starts.

use std::io::{BufRead, BufReader, Lines};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

use futures_util::future::join_all;
use tempfile::NamedTempFile;
use testbed::{Process, Redis, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::holds_keys;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args(["build", "--locked", "--example", "orders", "--message-format=json"]);
    // The features of `scripts/test`, or else the default ones, so that little is built again.
    cargo.args(cfg!(feature = "sqlite").then_some("--all-features"));
    // Build scripts watch the variables that Cargo sets for a test, and would run again.
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    let built = cargo.output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let mut messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter();
    let program = |message: serde_json::Value| message["executable"].as_str().map(PathBuf::from);
    messages.find_map(|message| program(message.unwrap())).unwrap()
});

struct Orders {
    process: Process,
    address: SocketAddr,
    /// The command lines that it printed.
    tour: Vec<String>,
    output: Lines<BufReader<ChildStdout>>,
    log: NamedTempFile,
}

impl Orders {
    fn start(redis: Option<&Redis>) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut command = Command::new(&*PROGRAM);
        command.env("PORT", "0").env("USERS", "alice:secret").env_remove("REDIS_URL");
        command.envs(redis.map(|redis| ("REDIS_URL", redis.url())));
        let mut process =
            Process::start(command.stdout(Stdio::piped()).stderr(log.reopen().unwrap()));
        let mut output = BufReader::new(process.child().stdout.take().unwrap()).lines();
        let mut lines = output.by_ref().map(Result::unwrap);
        let first = lines.next().unwrap_or_else(|| panic!("{:?}", fs::read_to_string(&log)));
        let address = first.strip_prefix("Listening on http://").unwrap().parse().unwrap();
        let tour = lines.take_while(|line| !line.starts_with("Ctrl-C"));
        let tour = tour.filter(|line| line.starts_with("  ")).collect();
        Self { process, address, tour, output, log }
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    fn runs(&self) -> usize {
        self.log().matches("placed an order").count()
    }

    /// Sends an order, with or without a key, and leaves its response unread.
    async fn send(&self, key: Option<&str>) -> TcpStream {
        let key = key.map_or(String::new(), |key| format!("idempotency-key: {key}\r\n"));
        let request = format!(
            "POST /orders HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{key}\
             authorization: Bearer secret\r\n\
             content-type: application/json\r\ncontent-length: 14\r\n\r\n{{\"item\":\"tea\"}}"
        );
        let mut socket = TcpStream::connect(self.address).await.unwrap();
        socket.write_all(request.as_bytes()).await.unwrap();
        socket
    }

    async fn order(&self, key: Option<&str>) -> String {
        let mut response = String::new();
        self.send(key).await.read_to_string(&mut response).await.unwrap();
        response
    }

    async fn interrupt(&mut self) {
        self.process.signal("INT");
        let status =
            eventually("it exits", || std::future::ready(self.process.child().try_wait().unwrap()));
        assert!(status.await.success(), "{}", self.log());
        assert_eq!(self.output.next().unwrap().unwrap(), "Drained.");
    }
}

async fn follow_the_tour(mut orders: Orders) {
    let run = |line: &String| {
        let variables = [("no_proxy", "*"), ("TOKEN", "secret")];
        let output = Command::new("sh").args(["-c", line]).envs(variables).output().unwrap();
        assert!(output.status.success(), "{line} failed");
        String::from_utf8(output.stdout).unwrap()
    };
    let outputs: Vec<_> = orders.tour.iter().map(run).collect();
    let [first, again, reused, double, placed] = &outputs[..] else { panic!("{outputs:?}") };
    let tally = |output: &str, order: &str| {
        ["201 Created", "idempotent-replayed: true", order].map(|text| output.matches(text).count())
    };
    assert_eq!(tally(first, r#""order":1"#), [1, 0, 1], "{first}");
    assert_eq!(tally(again, r#""order":1"#), [1, 1, 1], "{again}");
    assert!(reused.starts_with("HTTP/1.1 422") && reused.contains("key-reused"), "{reused}");
    assert_eq!(tally(double, r#""order":2"#), [2, 1, 2], "{double}");
    assert_eq!((placed.trim(), orders.runs()), (r#"{"placed":2}"#, 2));
    orders.interrupt().await;
}

#[tokio::test]
#[ignore = "needs curl"]
async fn the_printed_lines_do_what_they_say_in_memory() {
    follow_the_tour(Orders::start(None)).await;
}

#[tokio::test]
#[ignore = "needs redis-server and curl"]
async fn the_printed_lines_do_what_they_say_on_redis() {
    let redis = Redis::start().await;
    follow_the_tour(Orders::start(Some(&redis))).await;
    holds_keys(&redis, 2).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_hundred_copies_of_one_order_on_two_processes_run_once() {
    let redis = Redis::start().await;
    let servers = [Orders::start(Some(&redis)), Orders::start(Some(&redis))];
    let runs = || servers.iter().map(Orders::runs).sum::<usize>();
    let copies = |key| join_all(servers.iter().cycle().take(100).map(move |to| to.order(key)));

    let responses = copies(Some("a1")).await;
    let is_first =
        |response: &&String| !response.contains("replayed") && !response.contains("in-flight");
    let firsts: Vec<_> = responses.iter().filter(is_first).collect();
    assert!(matches!(firsts[..], [first] if first.starts_with("HTTP/1.1 201")), "{firsts:?}");
    assert_eq!(runs(), 1);

    let responses = copies(None).await;
    assert!(responses.iter().all(|response| response.starts_with("HTTP/1.1 201")), "{responses:?}");
    assert_eq!(runs(), 2);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_interrupt_waits_for_a_run_whose_client_has_left() {
    let redis = Redis::start().await;
    let mut first = Orders::start(Some(&redis));
    let client = first.send(Some("a1")).await;
    holds_keys(&redis, 1).await;
    drop(client);
    first.interrupt().await;
    assert_eq!(first.runs(), 1);

    let second = Orders::start(Some(&redis));
    let response = second.order(Some("a1")).await;
    assert!(response.contains("idempotent-replayed: true"), "{response}");
    assert_eq!(second.runs(), 0);
}
