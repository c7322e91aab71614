//! The time and memory that a canonical digest takes: `cargo bench --bench digest`.
//!
//! Each JSON body is also parsed into a `serde_json::Value`, in alternating rounds. The last time
//! is SHA-256 over the raw body, below which no digest can go.

// The digest is private to the crate, and only part of this module is used here.
#[allow(dead_code, unused_imports)]
#[path = "../src/request/payload/mod.rs"]
mod payload;

use std::hint::black_box;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{array, env, fs, io};

use bytes::Bytes;
use http::request::Parts;
use payload::Payload;
use serde_json::Value;
use sha2::{Digest, Sha256};

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data; boundary=X";
const SIZES: [usize; 3] = [1 << 10, 64 << 10, 2 << 20];
const ROUNDS: usize = 15;
const ROUND: Duration = Duration::from_millis(3);
/// The argument that makes this program measure the memory of one digest.
const MEMORY_PROBE: &str = "--memory-probe";

/// A name, a content type, and a function from a rough length to a body.
type Shape = (&'static str, &'static str, fn(usize) -> String);

const SHAPES: &[Shape] = &[
    ("orders", JSON, |len| array(len, order)),
    ("orders, indented", JSON, |len| {
        array(len, |n| format!("{:#}", order(n).parse::<Value>().expect("an order is JSON")))
    }),
    ("integers", JSON, |len| array(len, |n| (scatter(n) % 100_000).to_string())),
    ("single digits", JSON, |len| array(len, |n| (n % 10).to_string())),
    ("decimals", JSON, |len| array(len, |n| (scatter(n) as f64 / 1e7).to_string())),
    ("short strings", JSON, |len| array(len, |n| format!(r#""tag {n}""#))),
    ("escaped text", JSON, |len| array(len, |_| r#""\u63d0\u73b0\u4e2d \"ok\"\n""#.into())),
    ("one long string", JSON, |len| format!(r#"{{"file":"{}"}}"#, "QUJD".repeat(len / 4))),
    ("many members", JSON, |len| object(len, |n| format!(r#""{:x}":1"#, scatter(n)))),
    ("long common prefix", JSON, |len| {
        object(len, |n| format!(r#""https://example.com/catalogue/items/{:x}":1"#, scatter(n)))
    }),
    ("tiny repeated names", JSON, |len| {
        object(len, |n| if n % 16 == 0 { r#""a":0"# } else { r#""":0"# }.into())
    }),
    ("deep objects", JSON, |len| array(len, |_| nested(r#"{"b":0,"a":"#, "1", "}", 80))),
    ("deep arrays", JSON, |len| array(len, |_| nested("[", "1", "]", 126))),
    ("deep around the data", JSON, |len| nested(r#"{"b":0,"a":"#, &array(len, order), "}", 120)),
    ("form fields", FORM, |len| join(len, "&", |n| format!("f{:x}=a+b%21", scatter(n)))),
    ("tiny form fields", FORM, |len| join(len, "&", |n| ["b", "a"][n % 2].into())),
    ("many parts", MULTIPART, |len| join(len, "", |n| part(scatter(n), "1")) + "--X--"),
    ("one upload", MULTIPART, |len| part(0, &"x".repeat(len)) + "--X--"),
];

fn main() -> io::Result<()> {
    if let [_, flag, content_type, len] = &env::args().collect::<Vec<_>>()[..]
        && flag == MEMORY_PROBE
    {
        return memory_probe(content_type, len.parse().map_err(io::Error::other)?);
    }
    println!(
        "{:<22}{:>9}{:>12}{:>8}{:>15}{:>17}{:>15}",
        "shape", "bytes", "digest ns", "ns/B", "digest/Value", "SHA-256/Value", "memory/body"
    );
    report("small order", JSON, r#"{"item":"notebook","quantity":2,"amount":19990.50}"#.into())?;
    for &(name, content_type, make) in SHAPES {
        for len in SIZES {
            report(name, content_type, make(len))?;
        }
    }
    Ok(())
}

fn report(name: &str, content_type: &str, body: String) -> io::Result<()> {
    let (head, body) = (head(content_type), Bytes::from(body));
    let is_json = content_type == JSON;
    let [digest, parse, hash] = median_nanos([
        &|| _ = black_box(Payload::Canonical.fingerprint(black_box(&head), black_box(&body))),
        &|| {
            let value = is_json.then(|| serde_json::from_slice::<Value>(black_box(&body)));
            black_box(value.transpose().expect("the body is JSON"));
        },
        &|| _ = black_box(Sha256::digest(black_box(&body))),
    ]);
    let len = body.len() as f64;
    // Resident memory moves in pages, so it says nothing about a small body.
    let measurable = cfg!(target_os = "linux") && body.len() >= 1 << 20;
    let memory = measurable.then(|| extra_memory(content_type, &body)).transpose()?;
    let [versus_parse, floor, memory] = [
        is_json.then_some(digest / parse),
        is_json.then_some(hash / parse),
        memory.map(|bytes| bytes / len),
    ]
    .map(|ratio| ratio.map_or("-".into(), |ratio| format!("{ratio:.2}")));
    let per_byte = digest / len;
    println!(
        "{name:<22}{len:>9}{digest:>12.0}{per_byte:>8.2}{versus_parse:>15}{floor:>17}{memory:>15}"
    );
    Ok(())
}

/// The median time of each job, over rounds in which the jobs take turns.
fn median_nanos<const N: usize>(jobs: [&dyn Fn(); N]) -> [f64; N] {
    let time = |job: &dyn Fn(), calls: u32| {
        let start = Instant::now();
        (0..calls).for_each(|_| job());
        start.elapsed().as_nanos() as f64 / f64::from(calls)
    };
    let calls = jobs.map(|job| (ROUND.as_nanos() as f64 / time(job, 3).max(50.0)).ceil() as u32);
    let mut rounds: [[f64; N]; ROUNDS] =
        array::from_fn(|_| array::from_fn(|job| time(jobs[job], calls[job])));
    array::from_fn(|job| {
        rounds.sort_by(|a, b| a[job].total_cmp(&b[job]));
        rounds[ROUNDS / 2][job]
    })
}

/// By how many bytes one digest raises the peak resident memory of a fresh process. A counting
/// allocator would slow `serde_json` down, and so flatter the times.
fn extra_memory(content_type: &str, body: &[u8]) -> io::Result<f64> {
    let mut child = Command::new(env::current_exe()?)
        .args([MEMORY_PROBE, content_type, &body.len().to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    child.stdin.take().expect("stdin is piped").write_all(body)?;
    let output = child.wait_with_output()?;
    String::from_utf8_lossy(&output.stdout).trim().parse().map_err(io::Error::other)
}

fn memory_probe(content_type: &str, len: usize) -> io::Result<()> {
    let mut body = vec![0; len];
    io::stdin().read_exact(&mut body)?;
    let (head, body) = (head(content_type), Bytes::from(body));
    let before = peak_resident_bytes()?;
    black_box(Payload::Canonical.fingerprint(&head, &body).expect("the body is within limits"));
    println!("{}", peak_resident_bytes()? - before);
    Ok(())
}

fn peak_resident_bytes() -> io::Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = line.and_then(|line| line.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    kib.map(|kib| kib * 1024).ok_or_else(|| io::Error::other("no VmHWM in /proc/self/status"))
}

fn head(content_type: &str) -> Parts {
    let request = http::Request::post("/orders").header("content-type", content_type);
    request.body(()).expect("the head is valid").into_parts().0
}

/// Maps a counter to numbers in no order.
fn scatter(n: usize) -> usize {
    (n as u32).wrapping_mul(0x9E37_79B1) as usize
}

fn join(len: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    let (mut text, mut count) = (item(0), 1);
    while text.len() < len {
        text.extend([separator, &item(count)]);
        count += 1;
    }
    text
}

fn array(len: usize, item: impl Fn(usize) -> String) -> String {
    format!("[{}]", join(len, ",", item))
}

fn object(len: usize, member: impl Fn(usize) -> String) -> String {
    format!("{{{}}}", join(len, ",", member))
}

fn nested(open: &str, core: &str, close: &str, depth: usize) -> String {
    [&open.repeat(depth), core, &close.repeat(depth)].concat()
}

fn order(n: usize) -> String {
    format!(
        r#"{{"id":{n},"sku":"A-{:x}","quantity":2,"price":19.99,"gift":false,"to":{{"name":"Customer {n}","city":"Hangzhou"}},"tags":["new","sale"]}}"#,
        scatter(n)
    )
}

fn part(n: usize, content: &str) -> String {
    format!("--X\r\nContent-Disposition: form-data; name=\"f{n:x}\"\r\n\r\n{content}\r\n")
}
