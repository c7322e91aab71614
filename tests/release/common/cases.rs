//! Every state of every kind of record: how one version leaves it, and what a retry must then get.

use super::instance::{Instance, LONG_LEASE, SHORT_LEASE};
use super::place::Kind;
use super::submit::{Extra, Reply, Submit, Target};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// A token that has not been sent.
    Issued,
    Pending,
    /// With steps, the crash leaves open a step that cannot be checked or repeated.
    Lapsed,
    /// For a lock, the cooldown.
    Done,
    StatusOnly,
    Free,
    /// Free, but only for the same payload.
    Pinned,
    InDoubt,
    /// In doubt, and the reconciler could not tell.
    LookupFailed,
    /// In doubt, and the reconciler found no effect before the grace was over.
    FoundNothing,
    /// Done, by the reconciler's word.
    Reconciled,
    StepFinished,
    StepValueLost,
    CheckedStepOpen,
    RepeatableStepOpen,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub target: Target,
    pub state: State,
    /// The summary of the retry's reply.
    summary: &'static str,
    /// Who made each value in its body: the `first` run, the `retry`, or a lookup that `found` it.
    authors: &'static str,
}

type Row = (State, &'static str, &'static str);

const PLAIN: &[Row] = &[
    (State::Pending, "409 in-flight", ""),
    (State::Lapsed, "500 in-doubt", ""),
    (State::Done, "201 again", "first"),
    (State::StatusOnly, "409 duplicate", ""),
    (State::Free, "201", "retry"),
    (State::InDoubt, "500 in-doubt", ""),
];
const TOKEN: &[Row] = &[(State::Issued, "201", "retry")];
const RECONCILED: &[Row] = &[
    (State::Lapsed, "201 again", "found"),
    (State::InDoubt, "201 again", "found"),
    (State::LookupFailed, "201 again", "found"),
    (State::FoundNothing, "201 again", "found"),
    (State::Reconciled, "201 again", "found"),
];
const STEPS: &[Row] = &[
    (State::Pending, "409 in-flight", ""),
    (State::Lapsed, "500 in-doubt", ""),
    (State::Done, "201 again", "first first first"),
    (State::Pinned, "201", "retry retry retry"),
    (State::StepFinished, "201", "first retry retry"),
    (State::StepValueLost, "500 in-doubt", ""),
    (State::CheckedStepOpen, "201", "first found retry"),
    (State::RepeatableStepOpen, "201", "first first retry"),
];
const TRANSACTION: &[Row] = &[
    (State::Done, "201 again", "first"),
    (State::StatusOnly, "409 duplicate", ""),
    (State::Free, "201", "retry"),
    (State::Pinned, "201", "retry"),
    (State::Lapsed, "201", "retry"),
];
const LOCK: &[Row] = &[(State::Pending, "409 busy", ""), (State::Done, "429 cooling-down", "")];

pub fn cases(kind: Kind) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |route, is_encrypted, extra, rows: &[Row]| {
        let target = Target { route, is_encrypted, extra };
        let case = |&(state, summary, authors): &Row| Case { target, state, summary, authors };
        cases.extend(rows.iter().map(case));
    };
    add("lock", false, None, LOCK);
    for is_encrypted in [false, true] {
        for (route, rows) in [("job", PLAIN), ("job-payload", PLAIN), ("job-steps", STEPS)] {
            add(route, is_encrypted, None, rows);
        }
        for extra in [None, Some(Extra::Host), Some(Extra::RepeatedField), Some(Extra::Cookie)] {
            for route in ["key", "content", "keyless", "token"] {
                add(route, is_encrypted, extra, PLAIN);
            }
            add("token", is_encrypted, extra, TOKEN);
            add("reconciled", is_encrypted, extra, RECONCILED);
            add("steps", is_encrypted, extra, STEPS);
            if kind != Kind::Redis {
                add("transaction", is_encrypted, extra, TRANSACTION);
            }
        }
    }
    cases
}

/// A record that an instance has left.
pub struct Left {
    pub case: Case,
    pub submit: Submit,
    /// The reply to its run, if that succeeded.
    pub success: Option<Reply>,
    /// The downstream id of each effect that it has had.
    pub effects: Vec<String>,
}

/// Has `writer` leave a record for each case, and waits until the short leases have lapsed and the
/// reconciler may be called again.
pub async fn leave(writer: &Instance, cases: impl IntoIterator<Item = Case>) -> Vec<Left> {
    let mut left = Vec::new();
    for case in cases {
        left.push(case.leave(writer).await);
    }
    tokio::time::sleep(SHORT_LEASE * 3 / 2).await;
    left
}

impl Case {
    /// The case's name, which is also its user's.
    pub fn name(self) -> String {
        format!("{}-{:?}", self.target.name(), self.state)
    }

    /// How many effects the retry has.
    pub fn effects(self) -> usize {
        self.authors.matches("retry").count()
    }

    /// Whether the reply refuses a request with no key that came after its first run had ended.
    /// A version may do that in place of a replay.
    pub fn is_late_repeat(self, reply: &Reply) -> bool {
        (self.target.route, self.state, &*reply.summary)
            == ("keyless", State::Done, "409 duplicate")
    }

    async fn leave(self, writer: &Instance) -> Left {
        let submit = Submit::prepare(self.target, self.name(), &writer.app).await;
        let send = async |order, status: &str| {
            let reply = submit.doing(order).send(&writer.app).await;
            assert!(reply.summary.starts_with(status), "{}: {reply:?}", self.name());
            reply
        };
        let hold = if self.target.has_steps() { "hold reserve" } else { "hold" };
        let crash = async |order, lease| writer.crash_during(submit.doing(order), lease).await;
        let mut success = None;
        match self.state {
            State::Issued => {}
            State::Pending => crash(hold, LONG_LEASE).await,
            State::Lapsed => crash(hold, SHORT_LEASE).await,
            State::CheckedStepOpen => crash("hold charge", SHORT_LEASE).await,
            State::Done => success = Some(send("", "201").await),
            State::StatusOnly => success = Some(send("large", "201").await),
            State::Pinned if self.target.has_steps() => {
                send("fail reserve", "500").await;
                submit.resolve(&writer.app).await;
            }
            // A transactional handler pins the payload by taking its downstream id.
            State::Free | State::Pinned => drop(send("400", "400").await),
            State::InDoubt | State::StepFinished => drop(send("500", "500").await),
            State::StepValueLost => drop(send("large", "500").await),
            State::RepeatableStepOpen => drop(send("fail receipt", "500").await),
            State::LookupFailed => {
                send("500 unclear", "500").await;
                send("", "500 in-doubt").await;
            }
            State::FoundNothing => {
                send("500 nothing", "500").await;
                send("", "409 in-flight").await;
            }
            State::Reconciled => {
                send("500", "500").await;
                success = Some(send("", "201 again").await);
            }
        }
        Left { case: self, effects: writer.handler.effects(&submit.user), submit, success }
    }
}

impl Left {
    /// Sends the submit again to `reader`, which has not met it, and checks what follows.
    pub async fn retry(&self, reader: &Instance) -> Reply {
        let (name, retry) = (self.case.name(), self.submit.named("retry"));
        if let Some(changed) = self.with_another_payload() {
            assert_eq!(changed.send(&reader.app).await.summary, "422 key-reused", "{name}");
        }
        let reply = match self.case.state {
            State::Pending => retry.send(&reader.app).await,
            _ => retry.send_until_answered(&reader.app).await,
        };
        self.check(&reply, reader).await;
        reply
    }

    /// The same key with another payload, if the record must refuse that.
    pub fn with_another_payload(&self) -> Option<Submit> {
        let is_free = matches!(self.case.state, State::Free | State::Issued);
        let mut changed = self.submit.named("changed");
        changed.cents += 1;
        (self.case.target.compares_payloads() && !is_free).then_some(changed)
    }

    /// Checks that `reply`, and what `reader` did for it, are what the case expects.
    pub async fn check(&self, reply: &Reply, reader: &Instance) {
        let (case, name) = (self.case, self.case.name());
        assert_eq!(reader.handler.effects(&name).len(), case.effects(), "{name}: {reply:?}");
        if case.is_late_repeat(reply) {
            return;
        }
        let authors: Vec<_> = reply.body.split_whitespace().step_by(2).collect();
        assert_eq!((&*reply.summary, &*authors.join(" ")), (case.summary, case.authors), "{name}");
        if !authors.is_empty() {
            let has_same_ids = self.effects.iter().all(|id| reply.body.contains(id));
            assert!(has_same_ids, "{name}: {reply:?} after {:?}", self.effects);
            let is_whole = self.success.as_ref().is_none_or(|first| reply.replays(first));
            assert!(is_whole, "{name}: {reply:?} after {:?}", self.success);
        }
        if case.target.route == "transaction" {
            let bookings = reader.place.bookings().await;
            assert_eq!(bookings.iter().filter(|user| **user == name).count(), 1, "{name}");
        }
    }
}
