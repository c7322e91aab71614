//! Asking every server at once, and counting what each then holds.

use std::time::Duration;

use bytes::Bytes;
use redis::{Cmd, Value};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::voter::{Voter, VoterCall, VoterReply};
use crate::store::redis::runtimes::until;
use crate::store::redis::watch::Standing;
use crate::store::{Entry, StoreError, StoreErrorKind};

/// The rounds of one operation.
pub(super) struct Ballot<'a> {
    voters: &'a [Voter],
    votes: Vec<Vote>,
    round: u32,
    motion: Motion,
    /// Holds at most one reply for each call that this ballot has made.
    replies: (mpsc::UnboundedSender<VoterReply>, mpsc::UnboundedReceiver<VoterReply>),
}

/// What a ballot has to hear before it is decided.
enum Motion {
    /// A majority that holds the same.
    Plain,
    /// A majority that can be trusted, for a new lock with this value and lease.
    Claim(Bytes, Duration),
    /// Every server that answers in time, since the one that has restarted matters most.
    Restore,
}

#[derive(Clone)]
enum Vote {
    Awaited,
    Holds(Option<Entry>),
    /// For the rest of the ballot: an undo on a broken connection could yet erase a later vote.
    Failed(StoreError),
}

impl<'a> Ballot<'a> {
    pub(super) fn new(voters: &'a [Voter]) -> Self {
        let votes = vec![Vote::Awaited; voters.len()];
        Self { voters, votes, round: 0, motion: Motion::Plain, replies: mpsc::unbounded_channel() }
    }

    /// A server that can evict has no vote on a new lock.
    pub(super) fn for_claim(voters: &'a [Voter], value: Bytes, lease: Duration) -> Self {
        let vote = |voter: &Voter| {
            voter.node.watch.rule_out_eviction().map_or_else(Vote::Failed, |()| Vote::Awaited)
        };
        let votes = voters.iter().map(vote).collect();
        Self { votes, motion: Motion::Claim(value, lease), ..Self::new(voters) }
    }

    pub(super) fn for_restore(voters: &'a [Voter]) -> Self {
        Self { motion: Motion::Restore, ..Self::new(voters) }
    }

    /// Whether the claim has a majority of servers that cannot have forgotten another holder.
    ///
    /// A young server may have restarted, or may simply be new. It counts if every server agrees,
    /// since a holder would otherwise still show on one of them.
    pub(super) fn is_granted(&self) -> bool {
        let Motion::Claim(own, lease) = &self.motion else { return false };
        let is_unanimous = self.count(Some(own)) == self.voters.len();
        let counts = |(voter, vote): &(&Voter, &Vote)| {
            matches!(vote, Vote::Holds(Some(entry)) if entry.value == own)
                && match voter.node.watch.standing(*lease) {
                    Standing::Established => voter.node.watch.rule_out_eviction().is_ok(),
                    Standing::Young => is_unanimous,
                    Standing::Restarted => false,
                }
        };
        self.voters.iter().zip(&self.votes).filter(counts).count() >= self.majority()
    }

    /// Whether a majority holds the claim, but too few of those votes count so far.
    pub(super) fn lacks_trusted_votes(&self) -> bool {
        let Motion::Claim(own, _) = &self.motion else { return false };
        self.count(Some(own)) >= self.majority() && !self.is_granted()
    }

    pub(super) fn majority(&self) -> usize {
        self.voters.len() / 2 + 1
    }

    /// Sends the command to every server, and returns once a majority holds the same.
    ///
    /// Where a majority has answered and differs, the others get `patience`, on top of as long as
    /// that took. It fails once no majority can answer.
    pub(super) async fn ask(
        &mut self,
        command: &Cmd,
        is_release: bool,
        patience: Duration,
        holds: impl Fn(Value) -> Result<Option<Entry>, StoreError>,
    ) -> Result<(), StoreError> {
        self.round += 1;
        for voter in 0..self.voters.len() {
            if !matches!(self.votes[voter], Vote::Failed(_)) {
                self.votes[voter] = Vote::Awaited;
                self.send(voter, command, is_release);
            }
        }
        let (started, mut deadline) = (Instant::now(), None);
        while !self.is_decided()? {
            if deadline.is_none() && self.answers().count() >= self.majority() {
                deadline = Some(Instant::now() + started.elapsed() + patience);
            }
            let deadline = deadline.filter(|_| !self.lacks_trusted_votes());
            let reply = until(deadline, self.replies.1.recv()).await;
            let Some(VoterReply { voter, round, value }) = reply else { break };
            match value {
                _ if matches!(self.votes[voter], Vote::Failed(_)) => {}
                Ok(_) if round != self.round => {}
                value => {
                    self.votes[voter] =
                        value.and_then(&holds).map_or_else(Vote::Failed, Vote::Holds);
                }
            }
        }
        Ok(())
    }

    /// Sends the command without waiting. It leaves out the servers that turned the round down,
    /// and those whose value `spare` picks.
    pub(super) fn tell(&self, command: &Cmd, is_release: bool, spare: impl Fn(&Bytes) -> bool) {
        for (voter, vote) in self.votes.iter().enumerate() {
            match vote {
                Vote::Holds(Some(entry)) if spare(&entry.value) => {}
                Vote::Failed(error) if error.kind() != StoreErrorKind::Uncertain => {}
                _ => self.send(voter, command, is_release),
            }
        }
    }

    /// How many servers hold this value or, for `None`, nothing.
    pub(super) fn count(&self, value: Option<&Bytes>) -> usize {
        self.answers().filter(|entry| entry.map(|entry| &entry.value) == value).count()
    }

    /// How many servers hold something other than `own`.
    pub(super) fn rivals(&self, own: &Bytes) -> usize {
        self.answers().flatten().filter(|entry| entry.value != own).count()
    }

    /// The record that most servers hold, other than `own`, with the most time that it has left.
    pub(super) fn leader(&self, own: Option<&Bytes>) -> Option<Entry> {
        let entries = self.answers().flatten().filter(|entry| Some(&entry.value) != own);
        entries.max_by_key(|entry| (self.count(Some(&entry.value)), entry.ttl)).cloned()
    }

    fn answers(&self) -> impl Iterator<Item = Option<&Entry>> {
        self.votes.iter().filter_map(|vote| match vote {
            Vote::Holds(entry) => Some(entry.as_ref()),
            _ => None,
        })
    }

    fn is_decided(&self) -> Result<bool, StoreError> {
        let errors = self.votes.iter().filter_map(|vote| match vote {
            Vote::Failed(error) => Some(error),
            _ => None,
        });
        let failed = errors.clone().count();
        // One write that may yet land makes the whole uncertain.
        let worst = errors.max_by_key(|error| error.kind() == StoreErrorKind::Uncertain);
        if let Some(error) = worst.filter(|_| failed >= self.majority()) {
            let message = format!("no majority of the Redis quorum answered: {error}");
            return Err(StoreError::with_source(error.kind(), message, error.clone()));
        }
        let agreed =
            |entry: Option<&Entry>| self.count(entry.map(|entry| &entry.value)) >= self.majority();
        let needs_more = matches!(self.motion, Motion::Restore) || self.lacks_trusted_votes();
        let has_heard_all = self.answers().count() + failed == self.voters.len();
        Ok(has_heard_all || (self.answers().any(agreed) && !needs_more))
    }

    fn send(&self, voter: usize, command: &Cmd, is_release: bool) {
        let (command, replies) = (command.clone(), self.replies.0.clone());
        self.voters[voter].send(VoterCall {
            command,
            is_release,
            voter,
            round: self.round,
            replies,
        });
    }
}
