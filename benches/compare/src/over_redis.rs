//! An axum server, a Redis server and 32 connections, all on loopback.

use std::io::Write as _;

use std::net::SocketAddr;
use std::time::Instant;

use axum::Router;
use axum::serve::ListenerExt;
use idempotent::valkey::ValkeyStore;
use testbed::Redis;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tower_once::store::RedisStore;

use crate::rivals::{self, BARE, FLOOR, OURS, PEER};
use crate::samples::{Table, quantile, rotated};
use crate::workload::{ORDER, key, runs};

const ROUNDS: usize = 31;
const CONNECTIONS: u64 = 32;
const REQUESTS: u64 = CONNECTIONS * 200;

pub fn run() -> [Table; 2] {
    let server = Runtime::new().unwrap();
    let redis = server.block_on(Redis::start());
    let mut servers = server.block_on(async {
        let peer =
            ValkeyStore::with_client(rivals::client(&redis.url())).try_build().await.unwrap();
        [
            (BARE, serve(rivals::bare()).await),
            (FLOOR, serve(rivals::floor(&redis.url()).await).await),
            (PEER, serve(rivals::peer(peer)).await),
            (OURS, serve(rivals::ours(RedisStore::connect(redis.url()).await.unwrap())).await),
        ]
    });

    let mut first = Table::new("Redis: first requests a second", 0);
    let mut tail = Table::new("Redis: a first request's 99th percentile, ms", 2);
    let mut replay = Table::new("Redis: replays a second", 0);
    let mut memory = Table::new("Redis: MEMORY USAGE of a record, bytes", 0);
    Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        for round in 0..ROUNDS {
            for (name, address) in rotated(&mut servers, round) {
                redis.run(&["FLUSHALL"]).await;
                let (rate, latencies) = load(*address, 1).await;
                first.add(name, rate);
                tail.add(name, quantile(&latencies, 0.99));
                if *name != BARE {
                    replay.add(name, load(*address, 0).await.0);
                    let usage = "return redis.call('MEMORY', 'USAGE', redis.call('RANDOMKEY'))";
                    memory.add(name, redis.run(&["EVAL", usage, "0"]).await.parse().unwrap());
                }
            }
        }
    });

    for table in [&first, &tail, &replay, &memory] {
        table.print();
        println!(
            "  {:.2} of the peer's, {:.2} of the floor's",
            table.ratio(OURS, PEER),
            table.ratio(OURS, FLOOR)
        );
    }
    [first, replay]
}

async fn serve(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

/// Sends the same keys each time. Returns requests a second, and each one's milliseconds.
async fn load(address: SocketAddr, runs_each: u64) -> (f64, Vec<f64>) {
    let (runs_before, start) = (runs(), Instant::now());
    let connections: JoinSet<_> = (0..CONNECTIONS).map(|first| converse(address, first)).collect();
    let latencies = connections.join_all().await.concat();
    let rate = REQUESTS as f64 / start.elapsed().as_secs_f64();
    assert_eq!(runs() - runs_before, REQUESTS * runs_each);
    (rate, latencies)
}

/// A lean client, since it shares the cores with what it measures.
async fn converse(address: SocketAddr, first_key: u64) -> Vec<f64> {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (mut buffer, mut latencies) = (Vec::with_capacity(1024), Vec::new());
    for number in (first_key..REQUESTS).step_by(CONNECTIONS as usize) {
        let start = Instant::now();
        buffer.clear();
        write!(
            buffer,
            "POST /orders HTTP/1.1\r\nhost: shop\r\ncontent-type: application/json\r\n\
             content-length: 50\r\nx-user: user-1042\r\nidempotency-key: {}\r\n\r\n{ORDER}",
            key(number)
        )
        .unwrap();
        AsyncWriteExt::write_all(&mut socket, &buffer).await.unwrap();
        buffer.clear();
        while !is_whole(&buffer) {
            assert!(socket.read_buf(&mut buffer).await.unwrap() > 0, "the server hung up");
        }
        latencies.push(start.elapsed().as_secs_f64() * 1e3);
    }
    latencies
}

fn is_whole(received: &[u8]) -> bool {
    let mut headers = [httparse::EMPTY_HEADER; 8];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head) = response.parse(received).unwrap() else {
        return false;
    };
    assert_eq!(response.code, Some(201));
    received.len() >= head + 200
}
