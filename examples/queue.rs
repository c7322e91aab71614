//! A queue consumer that pays each payout once, though the queue delivers it more often.
//!
//! `cargo run --example queue` works through a few messages, prints what became of each, and ends.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tower_once::{BoxError, JobError, JobFailure, Jobs, store::MemoryStore};

const MAX_DELIVERIES: u32 = 5;

#[derive(Clone, Copy)]
struct Message {
    id: &'static str,
    account: &'static str,
    delivery: u32,
}

/// What a consumer can tell its queue.
#[derive(Debug, PartialEq)]
pub(crate) enum Reply {
    Acknowledge,
    Requeue,
    DeadLetter,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bank = Arc::<Bank>::default();
    work(&bank).await?;
    println!("the bank paid {:?}", bank.paid.lock());
    Ok(())
}

/// Empties a queue that holds duplicates, and returns the reply to each delivery.
pub(crate) async fn work(bank: &Arc<Bank>) -> Result<Vec<(&'static str, Reply)>, BoxError> {
    let jobs = Jobs::builder(MemoryStore::new()).retention(Duration::from_hours(4 * 24)).build()?;
    jobs.check().await?;
    let messages =
        [("m1", "sound"), ("m1", "sound"), ("m2", "busy"), ("m3", "silent"), ("m3", "silent")];
    let mut queue =
        VecDeque::from(messages.map(|(id, account)| Message { id, account, delivery: 1 }));
    let mut replies = Vec::new();
    while let Some(message) = queue.pop_front() {
        let reply = consume(&jobs, Arc::clone(bank), message).await;
        if reply == Reply::Requeue {
            queue.push_back(Message { delivery: message.delivery + 1, ..message });
        }
        replies.push((message.id, reply));
    }
    jobs.drain().await;
    Ok(replies)
}

async fn consume(jobs: &Jobs, bank: Arc<Bank>, message: Message) -> Reply {
    let pay = async move |_attempt| {
        bank.pay(message).await.map_err(|error| match error.kind() {
            // Only an error that proves that no money moved may let the job run again.
            io::ErrorKind::ConnectionRefused => JobFailure::NoEffect(error),
            _ => JobFailure::Unknown(error),
        })
    };
    // The payload leaves out the count of deliveries, which differs between duplicates.
    let error = match jobs.run_with("payouts", message.id, message.account, pay).await {
        Ok(done) => {
            println!("{}: receipt {}, replayed: {}", message.id, done.value, done.replayed);
            return Reply::Acknowledge;
        }
        Err(error) => error,
    };
    println!("{}: {error}", message.id);
    match error {
        JobError::Duplicate { .. } => Reply::Acknowledge,
        error if error.should_requeue() && message.delivery < MAX_DELIVERIES => Reply::Requeue,
        _ => Reply::DeadLetter,
    }
}

/// Stands in for a payment API, with the two ways in which one fails.
#[derive(Default)]
pub(crate) struct Bank {
    pub(crate) paid: Mutex<Vec<&'static str>>,
}

impl Bank {
    async fn pay(&self, message: Message) -> io::Result<usize> {
        if message.account == "busy" && message.delivery == 1 {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let mut paid = self.paid.lock();
        paid.push(message.id);
        match message.account {
            "silent" => Err(io::ErrorKind::TimedOut.into()),
            _ => Ok(paid.len()),
        }
    }
}
