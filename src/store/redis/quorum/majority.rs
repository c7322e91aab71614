//! A lock's steps, each decided by a majority.
//!
//! This is a store only as far as a lock needs one: a value is never replaced by a rival, and
//! the holder takes the time spent, and the clocks' drift, off its lease.

use std::time::Duration;

use bytes::Bytes;
use redis::Value;
use tokio::time::sleep;

use super::ballot::Ballot;
use super::voter::Voter;
use crate::RecordId;
use crate::store::redis::command::{self, RedisKey, ScriptNaming};
use crate::store::redis::failure::{refused, uncertain};
use crate::store::{Entry, StoreError, StoreErrorKind, Write, Written};

/// How long each round of a claim waits for a server that could break a tie. The pause after a
/// split vote is a random part of it.
const ROUNDS_MS: [u64; 6] = [4, 8, 16, 32, 64, 128];
/// The same for the steps that have one round.
const PATIENCE: Duration = Duration::from_millis(50);

pub(super) struct Majority {
    pub(super) voters: Vec<Voter>,
}

impl Majority {
    pub(super) async fn insert(&self, write: Write) -> Result<Written, StoreError> {
        if write.is_claim { self.take(write).await } else { self.restore(write).await }
    }

    /// A lock is free only if a majority says so.
    pub(super) async fn read(&self, id: RecordId) -> Result<Option<Entry>, StoreError> {
        let read = command::read(ScriptNaming::Source, &RedisKey::new(id));
        let mut ballot = Ballot::new(&self.voters);
        ballot.ask(&read, false, PATIENCE, command::entry).await?;
        Ok(ballot.leader(None).filter(|_| ballot.count(None) < ballot.majority()))
    }

    pub(super) async fn swap(&self, expected: Bytes, write: Write) -> Result<Written, StoreError> {
        if write.ttl.is_zero() {
            self.release(expected, write).await
        } else {
            self.extend(expected, write).await
        }
    }

    async fn take(&self, write: Write) -> Result<Written, StoreError> {
        let (key, own) = (RedisKey::new(write.id), &write.value);
        let insert = command::insert(ScriptNaming::Source, &key, &write);
        let mut ballot = Ballot::for_claim(&self.voters, own.clone(), write.ttl);
        for (round, patience) in ROUNDS_MS.map(Duration::from_millis).into_iter().enumerate() {
            let asked = ballot.ask(&insert, false, patience, holds(own)).await;
            let won = ballot.count(Some(own));
            if ballot.is_granted() {
                return Ok(Written::Applied);
            }
            let delete = Write::new(write.id, Bytes::new(), Duration::ZERO);
            let undo = command::swap(ScriptNaming::Source, &key, own, &delete);
            ballot.tell(&undo, true, |held| held != own);
            asked?;
            if ballot.lacks_trusted_votes() && ballot.rivals(own) == 0 {
                return Err(refused(
                    "too many servers of the Redis quorum started less than a lease ago, and may \
                     have forgotten who holds the lock",
                ));
            }
            // With no vote of its own, a claim has no part in the split, and leaves it to the rest.
            let has_lost = |rival: &Entry| {
                won == 0
                    || ballot.count(Some(&rival.value)) >= ballot.majority()
                    || round + 1 == ROUNDS_MS.len()
            };
            if let Some(rival) = ballot.leader(Some(own)).filter(has_lost) {
                return Ok(Written::Found(rival.value));
            }
            sleep(patience.mul_f32(rand::random_range(0.0..0.5))).await;
        }
        Err(undecided())
    }

    /// Puts a lock that is already held, or its cooldown, on the servers that have lost it.
    async fn restore(&self, write: Write) -> Result<Written, StoreError> {
        let insert = command::insert(ScriptNaming::Source, &RedisKey::new(write.id), &write);
        let mut ballot = Ballot::for_restore(&self.voters);
        ballot.ask(&insert, false, PATIENCE, holds(&write.value)).await.map_err(uncertain)?;
        let leader = ballot.leader(None).map(|leader| leader.value);
        match leader.filter(|leader| ballot.count(Some(leader)) >= ballot.majority()) {
            Some(leader) if leader != write.value => Ok(Written::Found(leader)),
            Some(own) if ballot.rivals(&own) == 0 => Ok(Written::Applied),
            // A losing claim is in the way until it is taken back, so the journal tries again.
            _ => Err(undecided()),
        }
    }

    /// Renews the lock, or turns it into its cooldown.
    async fn extend(&self, expected: Bytes, write: Write) -> Result<Written, StoreError> {
        let (key, own) = (RedisKey::new(write.id), &write.value);
        let swap = command::swap(ScriptNaming::Source, &key, &expected, &write);
        let insert = command::insert(ScriptNaming::Source, &key, &write);
        let mut ballot = Ballot::new(&self.voters);
        let majority = ballot.majority();
        ballot.ask(&swap, false, PATIENCE, holds(own)).await.map_err(uncertain)?;
        if ballot.count(Some(own)) >= majority {
            // Spreads the record, so that it outlives the next server to fail.
            ballot.tell(&insert, false, |_| true);
            return Ok(Written::Applied);
        }
        let rivals = ballot.rivals(own);
        if rivals + ballot.count(None) >= majority {
            let rival = ballot.leader(Some(own)).filter(|_| rivals >= majority);
            return Ok(rival.map_or(Written::Absent, |rival| Written::Found(rival.value)));
        }
        // A server of the holder's majority is away, so one that is free takes its place.
        ballot.ask(&insert, false, PATIENCE, holds(own)).await.map_err(uncertain)?;
        if ballot.count(Some(own)) >= majority { Ok(Written::Applied) } else { Err(undecided()) }
    }

    /// Whatever a server answers, it no longer holds the lock. So any majority will do.
    async fn release(&self, expected: Bytes, write: Write) -> Result<Written, StoreError> {
        let delete =
            command::swap(ScriptNaming::Source, &RedisKey::new(write.id), &expected, &write);
        let mut ballot = Ballot::new(&self.voters);
        ballot.ask(&delete, true, Duration::ZERO, holds(&expected)).await.map_err(uncertain)?;
        Ok(match ballot.leader(None) {
            _ if ballot.count(Some(&expected)) > 0 => Written::Applied,
            Some(rival) => Written::Found(rival.value),
            None => Written::Absent,
        })
    }
}

/// Reads the reply to a write as what the server holds, which is `own` if it was applied.
fn holds(own: &Bytes) -> impl Fn(Value) -> Result<Option<Entry>, StoreError> {
    move |reply| {
        let value = match command::written(reply)? {
            Written::Applied => Some(own.clone()),
            Written::Found(found) => Some(found),
            Written::Absent => None,
        };
        Ok(value.map(|value| Entry::new(value, Duration::ZERO)))
    }
}

fn undecided() -> StoreError {
    StoreError::new(StoreErrorKind::Uncertain, "the servers of the Redis quorum do not agree")
}
