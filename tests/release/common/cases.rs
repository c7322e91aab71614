//! Every state of every kind of record: how one version leaves it, and what a retry must then get.

use std::time::Duration;

use axum::Router;

use super::handler::Handler;
use super::instance::{LONG_LEASE, Reply, Submit, Version};
use super::place::{Kind, Place};

/// As long as a transactional run's.
pub const SHORT_LEASE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// A token that has not been sent.
    Issued,
    Pending,
    Lapsed,
    /// For a lock, the cooldown.
    Done,
    StatusOnly,
    Free,
    InDoubt,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub route: &'static str,
    pub state: State,
    /// The summary of the retry's reply.
    expected: &'static str,
}

/// The summary of a reply from a run of the handler.
const RUNS: &str = "201";

pub fn cases(kind: Kind) -> Vec<Case> {
    let usual = [
        (State::Pending, "409 in-flight"),
        (State::Lapsed, "500 in-doubt"),
        (State::Done, "201 again"),
        (State::StatusOnly, "409 duplicate"),
        (State::Free, RUNS),
        (State::InDoubt, "500 in-doubt"),
    ];
    let mut cases = Vec::new();
    let mut add = |route, states: &[(State, &'static str)]| {
        cases.extend(states.iter().map(|&(state, expected)| Case { route, state, expected }));
    };
    for route in ["key", "content", "token", "job"] {
        add(route, &usual);
    }
    add("token", &[(State::Issued, RUNS)]);
    add("lock", &[(State::Pending, "409 busy"), (State::Done, "429 cooling-down")]);
    if kind != Kind::Redis {
        add("transaction", &[(State::Done, "201 again"), (State::StatusOnly, "409 duplicate")]);
        add("transaction", &[(State::Free, RUNS), (State::Lapsed, RUNS)]);
    }
    cases
}

impl Case {
    /// The case's name, which is also its user's.
    pub fn name(self) -> String {
        format!("{}-{:?}", self.route, self.state)
    }

    /// Has `version`, of which `app` is an instance, put a record in this state. A lease that is
    /// to lapse has yet to.
    pub async fn leave(self, version: Version, app: &Router, place: &Place) -> Submit {
        let submit = Submit::prepare(self.route, self.name(), app).await;
        let end_with = async |order, status: &str| {
            let reply = submit.doing(order).send(app).await;
            assert!(reply.summary.starts_with(status), "{}: {reply:?}", self.name());
        };
        match self.state {
            State::Issued => {}
            State::Pending => version.crash_during(&submit, place, LONG_LEASE).await,
            State::Lapsed => version.crash_during(&submit, place, SHORT_LEASE).await,
            State::Done => end_with("", "201").await,
            State::StatusOnly => end_with("large", "201").await,
            State::Free => end_with("400", "400").await,
            State::InDoubt => end_with("500", "500").await,
        }
        submit
    }

    /// Sends the submit again to `app`, whose `handler` has not met it, and checks what follows.
    pub async fn retry(
        self,
        submit: &Submit,
        app: &Router,
        handler: &Handler,
        place: &Place,
    ) -> Reply {
        let (name, retry) = (self.name(), submit.named("retry"));
        let runs = usize::from(self.expected == RUNS);
        if runs == 0 && ["key", "token", "transaction"].contains(&self.route) {
            let mut changed = retry.clone();
            changed.cents += 1;
            assert_eq!(changed.send(app).await.summary, "422 key-reused", "{name}");
        }
        let reply = match self.state {
            State::Lapsed => retry.send_until_answered(app).await,
            _ => retry.send(app).await,
        };
        assert_eq!(reply.summary, self.expected, "{name}");
        assert_eq!(handler.runs(&name), runs, "{name}");
        if self.expected == "201 again" {
            assert!(reply.body.starts_with("first "), "{name}: {reply:?}");
        }
        if self.route == "transaction" {
            assert_eq!(
                place.bookings().await.iter().filter(|user| **user == name).count(),
                1,
                "{name}"
            );
        }
        reply
    }
}
