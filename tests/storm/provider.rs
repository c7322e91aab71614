//! A payment provider in a process of its own, which books on every call and has a lookup by id.
//!
//! A call is one line over TCP, and so is its reply. `?` stands for a timeout or a lost reply.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::io::{self, AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tower_once::BoxError;

use crate::clients::never_retries;
use crate::ledger::{Effect, Kind, Ledger};

/// How long after its caller has given up a slow call is booked.
const LATE: Duration = Duration::from_secs(1);
const UNKNOWN: &str = "?";
const NOT_FOUND: &str = "none";
const SLOWEST: &str = "slowest booking in ms";

struct Books {
    ledger: Ledger,
    receipts: HashMap<u128, i64>,
    calls: u64,
    /// The bookings, by submit and kind, whose next reply is to be lost.
    doomed: HashSet<(i64, i64)>,
    counts: BTreeMap<String, u64>,
}

pub async fn serve(listener: TcpListener, ledger: Ledger) {
    let (receipts, doomed, counts) = Default::default();
    let books = Books { ledger, receipts, calls: 0, doomed, counts };
    let books = Arc::new(Mutex::new(books));
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(converse(stream, Arc::clone(&books)));
    }
}

async fn converse(stream: TcpStream, books: Arc<Mutex<Books>>) -> io::Result<()> {
    let (mut stream, mut line) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut line).await? > 0 && line.ends_with('\n') {
        let reply = reply(&books, line.trim_end()) + "\n";
        stream.write_all(reply.as_bytes()).await?;
        line.clear();
    }
    Ok(())
}

fn reply(shared: &Arc<Mutex<Books>>, line: &str) -> String {
    let mut books = shared.lock();
    let id = |text| u128::from_str_radix(text, 16).unwrap();
    match line.split(' ').collect::<Vec<_>>()[..] {
        ["book", name, submit, kind, sent] => {
            let (id, sent) = (id(name), sent.parse().unwrap());
            let kind = Kind::from_number(kind.parse().unwrap());
            let effect = Effect::new(submit.parse().unwrap(), kind);
            books.calls += 1;
            // More goes wrong for those who leave, so that even a short run gives the sweep work.
            let is_unlucky = never_retries(effect.submit) && rand::random_ratio(1, 20);
            let is_doomed = books.doomed.remove(&(effect.submit, kind as i64));
            match books.calls {
                _ if is_doomed => _ = books.book(id, effect, sent),
                call if call % 2000 == 101 => books.count("lost calls"),
                call if call % 200 == 102 => {
                    books.count("late bookings");
                    let shared = Arc::clone(shared);
                    tokio::spawn(async move {
                        sleep(LATE).await;
                        shared.lock().book(id, effect, sent);
                    });
                }
                call if call % 50 == 0 || is_unlucky => {
                    books.count("lost replies");
                    books.book(id, effect, sent);
                }
                _ => return books.book(id, effect, sent).to_string(),
            }
            UNKNOWN.to_owned()
        }
        ["find", _] if rand::random_ratio(1, 20) => UNKNOWN.to_owned(),
        ["find", name] => books.receipts.get(&id(name)).map_or(NOT_FOUND.into(), i64::to_string),
        ["doom", submit, kind] => {
            books.doomed.insert((submit.parse().unwrap(), kind.parse().unwrap()));
            String::new()
        }
        ["doomed"] => books.doomed.len().to_string(),
        ["count", ..] => {
            books.count(&line["count ".len()..]);
            String::new()
        }
        ["report"] => serde_json::to_string(&books.counts).unwrap(),
        _ => panic!("the provider does not know the call {line:?}"),
    }
}

impl Books {
    fn book(&mut self, id: u128, effect: Effect, sent_ms: u64) -> i64 {
        // Receipts stand for a mail service that remembers ids, as a repeatable step needs.
        if let Some(receipt) = self.receipts.get(&id).filter(|_| effect.kind == Kind::Receipt) {
            return *receipt;
        }
        self.ledger.append(effect);
        self.receipts.insert(id, effect.receipt);
        let slowest = self.counts.entry(SLOWEST.to_owned()).or_default();
        *slowest = now_ms().saturating_sub(sent_ms).max(*slowest);
        effect.receipt
    }

    fn count(&mut self, event: &str) {
        *self.counts.entry(event.to_owned()).or_default() += 1;
    }
}

fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

pub fn booking(id: &str, submit: i64, kind: Kind) -> String {
    format!("book {id} {submit} {} {}\n", kind as i64, now_ms())
}

/// A client of the provider.
pub struct Provider {
    pub port: u16,
    idle: Mutex<Vec<BufReader<TcpStream>>>,
}

impl Provider {
    pub fn at(port: u16) -> Self {
        Self { port, idle: Mutex::default() }
    }

    pub async fn book(&self, id: String, submit: i64, kind: Kind) -> Result<i64, BoxError> {
        Ok(self.call(booking(&id, submit, kind)).await?.parse()?)
    }

    pub async fn find(&self, id: String) -> Result<Option<i64>, BoxError> {
        let reply = self.call(format!("find {id}\n")).await?;
        Ok(if reply == NOT_FOUND { None } else { Some(reply.parse()?) })
    }

    /// Makes the provider lose its reply to this booking, once.
    pub async fn lose_reply_to(&self, submit: i64, kind: Kind) {
        self.call(format!("doom {submit} {}\n", kind as i64)).await.unwrap();
    }

    pub async fn has_lost_the_reply(&self) -> bool {
        self.call("doomed\n".to_owned()).await.unwrap() == "0"
    }

    /// Adds to the report. The provider keeps the counts, since it is never killed.
    pub async fn count(&self, event: &str) {
        self.call(format!("count {event}\n")).await.unwrap();
    }

    pub async fn report(&self) -> BTreeMap<String, u64> {
        serde_json::from_str(&self.call("report\n".to_owned()).await.unwrap()).unwrap()
    }

    async fn call(&self, line: String) -> Result<String, BoxError> {
        let idle = self.idle.lock().pop();
        let mut stream = match idle {
            Some(stream) => stream,
            None => BufReader::new(TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?),
        };
        stream.write_all(line.as_bytes()).await?;
        let mut reply = String::new();
        stream.read_line(&mut reply).await?;
        self.idle.lock().push(stream);
        match reply.strip_suffix('\n') {
            None | Some(UNKNOWN) => Err("the provider gave no answer".into()),
            Some(reply) => Ok(reply.to_owned()),
        }
    }
}
