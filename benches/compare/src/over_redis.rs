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
/// Empties Redis, except for the canary, whose loss would make the store hold new submits.
const CLEAR: &str = "for _, key in ipairs(redis.call('KEYS', '*')) do
  if not key:find('^once:canary:') then redis.call('DEL', key) end
end";
const RECORD_SIZE: &str = "local key
repeat key = redis.call('RANDOMKEY') until not key:find('^once:canary:')
return redis.call('MEMORY', 'USAGE', key)";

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
    let mut processor = Table::new("Redis: its own processor time for a first request, µs", 2);
    let mut memory = Table::new("Redis: MEMORY USAGE of a record, bytes", 0);
    Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        for round in 0..ROUNDS {
            for (name, address) in rotated(&mut servers, round) {
                redis.run(&["EVAL", CLEAR, "0"]).await;
                // New keys in each round, since the journal remembers the earlier ones.
                let (keys_from, busy_before) = (round as u64 * REQUESTS, busy_seconds(&redis).await);
                let (rate, latencies) = load(*address, keys_from, 1).await;
                let busy = busy_seconds(&redis).await - busy_before;
                first.add(name, rate);
                tail.add(name, quantile(&latencies, 0.99));
                if *name != BARE {
                    replay.add(name, load(*address, keys_from, 0).await.0);
                    processor.add(name, busy * 1e6 / REQUESTS as f64);
                    let size = redis.run(&["EVAL", RECORD_SIZE, "0"]).await;
                    memory.add(name, size.parse().unwrap());
                }
            }
        }
    });

    for table in [&first, &tail, &replay, &processor, &memory] {
        table.print();
        println!(
            "  {:.2} of the peer's, {:.2} of the floor's",
            table.ratio(OURS, PEER),
            table.ratio(OURS, FLOOR)
        );
    }
    [first, replay]
}

async fn busy_seconds(redis: &Redis) -> f64 {
    let seconds = async |field| redis.info(field).await.parse::<f64>().unwrap();
    seconds("used_cpu_sys").await + seconds("used_cpu_user").await
}

async fn serve(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

/// Returns requests a second, and each one's milliseconds.
async fn load(address: SocketAddr, keys_from: u64, runs_each: u64) -> (f64, Vec<f64>) {
    let (runs_before, start) = (runs(), Instant::now());
    let connections: JoinSet<_> = (0..CONNECTIONS).map(|first| converse(address, keys_from, first)).collect();
    let latencies = connections.join_all().await.concat();
    let rate = REQUESTS as f64 / start.elapsed().as_secs_f64();
    assert_eq!(runs() - runs_before, REQUESTS * runs_each);
    (rate, latencies)
}

/// A lean client, since it shares the cores with what it measures.
async fn converse(address: SocketAddr, keys_from: u64, first_key: u64) -> Vec<f64> {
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
            key(keys_from + number)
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
