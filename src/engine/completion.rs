//! A run whose work completes the record in a transaction of its own.
//!
//! The engine hands out a statement, and afterwards trusts only what the record holds.
#![cfg_attr(
    not(any(feature = "mysql", feature = "postgres", feature = "sqlite")),
    expect(dead_code)
)]

use std::sync::Arc;

use super::context::Context;
use super::lease::{Lease, Signal};
use super::machine::{Answer, Ending, Replay, Report, Ruling, Settled, Verdict};
use super::terms::Kind;
use crate::store::transaction::CompletionStatement;
use crate::store::{StoreError, StoreErrorKind};

/// Why the work cannot have its statement.
pub(crate) enum NoStatement {
    Ended,
    LeaseLost,
    Store(StoreError),
}

/// The statement that records `answer`. From now on a commit can land at any time.
pub(crate) fn statement(
    context: &Context,
    answer: &Answer,
) -> Result<CompletionStatement, NoStatement> {
    let lease = &context.lease;
    let transactor = lease.engine.shared.transactor.as_ref().ok_or(NoStatement::Ended)?;
    if context.leases().chain(&lease.kept_locks()).any(|lease| lease.is_lost()) {
        return Err(NoStatement::LeaseLost);
    }
    // In this order, a run that is ending either sees the signal or is seen to have ended.
    lease.raise(Signal::CommitUnanswered);
    if lease.has(Signal::Ended) {
        return Err(NoStatement::Ended);
    }
    let (claimed, done) =
        lease.ask(|hold, terms| (hold.value().clone(), hold.completion(terms, answer)));
    transactor.completion(claimed, done).map_err(NoStatement::Store)
}

/// Finds out whether the statement was committed, and shuts it out if it was not. Gives the ending
/// if the work's own result stands, or else what its caller must hear, and what the record held.
pub(super) async fn conclude(
    lease: &Arc<Lease>,
    report: Report,
) -> (Result<Ending, Verdict>, Option<Settled>) {
    let has_statement = lease.has(Signal::CommitUnanswered);
    // Nearly always the commit has landed, and a read is cheaper than the swap that would show it.
    if has_statement && let Some(recorded) = recorded(lease).await {
        lease.stop_renewing();
        lease.wake_waiters();
        let concluded = match is_same_answer(lease, &report, &recorded) {
            true => Ok(Ending::Done(Answer::default())),
            false => Err(Verdict::Done(recorded)),
        };
        return (concluded, Some(Settled::DoneEarlier));
    }

    let is_success = report.ruling == Ruling::TookEffect;
    let (ending, overruled) = lease.ask(|hold, terms| hold.judge(terms, report));
    let as_reported = match ending {
        Ending::Done(_) => Ending::Done(Answer::default()),
        Ending::Failed => Ending::Failed,
        Ending::Unknown => Ending::Unknown,
    };
    // This swap is answered only once a transaction that has run the statement has ended.
    let settled = lease.write_ending(ending).await;
    let may_have_expired = || lease.ask(|hold, terms| hold.may_have_expired(terms, lease.age()));
    let verdict = match settled {
        Some(Settled::DoneEarlier) => {
            Some(recorded(lease).await.map_or_else(unknown, Verdict::Done))
        }
        None if has_statement => Some(unknown()),
        Some(Settled::Displaced) if has_statement && may_have_expired() => {
            Some(Verdict::InDoubt(None))
        }
        _ => {
            if is_success {
                tracing::error!(
                    record_id = %lease.id,
                    "a handler or job took its `Completion` and succeeded, but its statement was \
                     not committed: run it in the transaction before every success, and pass its \
                     error on"
                );
            }
            overruled
        }
    };
    (verdict.map_or(Ok(as_reported), Err), settled)
}

/// The answer that this run has committed, if the store can show it now.
async fn recorded(lease: &Lease) -> Option<Replay> {
    let found = lease.engine.read(lease.id).await.ok()??;
    lease.ask(|hold, _| hold.completed(&found.value))
}

/// Middleware may have added to a successful response since it was recorded, so only its status has
/// to agree.
fn is_same_answer(lease: &Lease, report: &Report, recorded: &Replay) -> bool {
    let Answer { bytes, brief, .. } = &report.answer;
    if report.ruling == Ruling::TookEffect && lease.engine.terms.kind != Kind::Job {
        return bytes.get(..*brief) == recorded.answer.get(..*brief);
    }
    !bytes.is_empty() && *bytes == recorded.answer
}

fn unknown() -> Verdict {
    let message = "cannot find out yet whether the handler's transaction was committed";
    Verdict::Withheld(StoreError::new(StoreErrorKind::Uncertain, message))
}
