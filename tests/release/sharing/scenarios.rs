//! A new instance opens all that an old one wrote. An old one may refuse what a new one wrote, but
//! must never run it again.

use tokio::task::JoinSet;

use crate::common::cases::{Case, Left, State, cases, leave};
use crate::common::instance::{Instance, SHORT_LEASE, Setup};
use crate::common::place::Place;
use crate::common::submit::{Extra, Reply, Submit, Target};
use crate::{NEW, OLD};

const COPIES: usize = 4;

/// The table is the release's, and the new version's migration has run on it.
async fn deploy(place: &Place, old: Setup) -> (Instance, Instance) {
    (OLD.migrate)(place.clone()).await;
    let old = OLD.instance(place, old).await;
    (NEW.migrate)(place.clone()).await;
    (old, NEW.instance(place, Setup::Usual).await)
}

/// A new instance may store more than the release can read for an extra, for a request with no
/// key, and in the notes of a run that has not ended. It has no cause to elsewhere.
fn old_instance_may_refuse(target: Target, state: State) -> bool {
    let has_ended = matches!(state, State::Done | State::StatusOnly | State::Free | State::Issued);
    // A double click is told by the age of a done record, which such a request stores for that.
    let is_done = matches!(state, State::Done | State::StatusOnly);
    let has_age = is_done && matches!(target.route, "content" | "token");
    let stores_more = target.extra.is_some() || target.route == "keyless" || has_age;
    target.route != "lock" && (stores_more || !has_ended)
}

pub async fn a_new_instance_takes_up_what_an_old_one_left(place: &Place) {
    (OLD.migrate)(place.clone()).await;
    let left = leave(&OLD.instance(place, Setup::Usual).await, cases(place.kind)).await;
    (NEW.migrate)(place.clone()).await;
    let new = NEW.instance(place, Setup::Usual).await;
    for left in left {
        left.retry(&new).await;
    }
}

pub async fn an_old_instance_takes_up_or_refuses_what_a_new_one_left(place: &Place) {
    let (old, writer) = deploy(place, Setup::Usual).await;
    let new = NEW.instance(place, Setup::Usual).await;
    for left in leave(&writer, cases(place.kind)).await {
        let (case, name) = (left.case, left.case.name());
        if !old_instance_may_refuse(case.target, case.state) {
            left.retry(&old).await;
            continue;
        }
        if let Some(changed) = left.with_another_payload() {
            let reply = changed.send(&old.app).await;
            assert!(reply.is_refusal(), "{name}: {reply:?}");
        }
        let reply = left.submit.named("retry").send(&old.app).await;
        if reply.is_refusal() {
            assert_eq!(old.handler.effects(&name), [""; 0], "{name}: {reply:?}");
            left.retry(&new).await;
        } else {
            left.check(&reply, &old).await;
        }
    }
}

/// Whether nothing has happened, so that any instance may run the submit.
fn is_free(case: &Case) -> bool {
    let was_rolled_back = (case.target.route, case.state) == ("transaction", State::Lapsed);
    was_rolled_back || matches!(case.state, State::Issued | State::Free | State::Pinned)
}

pub async fn an_old_instance_that_reruns_doubts_runs_nothing_else(place: &Place) {
    // The setting asks for these to run again.
    let is_doubt_without_steps = |case: &Case| {
        let doubts = [State::Lapsed, State::InDoubt, State::LookupFailed, State::FoundNothing];
        doubts.contains(&case.state) && !case.target.has_steps()
    };
    let is_covered = |case: &Case| case.target.route != "lock" && !is_doubt_without_steps(case);
    runs_nothing(place, Setup::Rerun, is_covered).await;
}

pub async fn an_old_instance_without_the_key_runs_nothing(place: &Place) {
    // The id of a request that is known by its content depends on the key.
    let is_covered = |case: &Case| case.target.is_encrypted && !case.target.is_known_by_content();
    runs_nothing(place, Setup::RerunWithoutKey, is_covered).await;
}

async fn runs_nothing(place: &Place, setup: Setup, is_covered: impl Fn(&Case) -> bool) {
    let (old, writer) = deploy(place, setup).await;
    let new = NEW.instance(place, Setup::Usual).await;
    let cases = cases(place.kind).into_iter().filter(|case| is_covered(case) && !is_free(case));
    for left in leave(&writer, cases.collect::<Vec<_>>()).await {
        let Left { case, submit, success, .. } = &left;
        for submit in left.with_another_payload().into_iter().chain([submit.named("retry")]) {
            let reply = submit.send(&old.app).await;
            let is_replay = success.as_ref().is_some_and(|first| reply.replays(first));
            assert!(is_replay || reply.is_refusal(), "{}: {reply:?}", case.name());
        }
        assert_eq!(old.handler.effects(&submit.user), [""; 0], "{}", case.name());
        left.retry(&new).await;
    }
}

pub async fn both_race_and_each_submit_runs_once(place: &Place) {
    let (old, new) = deploy(place, Setup::Usual).await;
    let rerunning = OLD.instance(place, Setup::Rerun).await;
    let mut booked = Vec::new();
    for case in cases(place.kind).into_iter().filter(|case| case.state == State::Done) {
        for turn in 0..4 {
            // The versions take turns to issue the token, and to get the first copy.
            let (old, issuer) = if turn < 2 { (&old, &new) } else { (&rerunning, &rerunning) };
            let user = format!("{}-{turn}", case.target.name());
            let submit = Submit::prepare(case.target, user, &issuer.app).await;
            race(&submit, old, &new, turn).await;
            booked.extend((case.target.route == "transaction").then_some(submit.user));
        }
    }
    let mut bookings = place.bookings().await;
    bookings.sort();
    booked.sort();
    assert_eq!(bookings, booked);
}

async fn race(submit: &Submit, old: &Instance, new: &Instance, turn: usize) {
    let send = |copy: usize| {
        let is_old = (turn + copy).is_multiple_of(2);
        let (submit, app) = (submit.named(copy), if is_old { old } else { new }.app.clone());
        async move { (is_old, submit.send_until_answered(&app).await) }
    };
    let replies = (0..COPIES).map(send).collect::<JoinSet<_>>().join_all().await;

    let Submit { target, user, .. } = submit;
    let (ran, others): (Vec<_>, Vec<_>) =
        replies.iter().partition(|(_, reply)| reply.summary == "201");
    let [(_, first)] = ran[..] else { panic!("{user}: {replies:?}") };
    let reported: Vec<_> = first.body.split(' ').skip(1).step_by(2).collect();
    let effects = [old.handler.effects(user), new.handler.effects(user)].concat();
    assert_eq!(effects, reported, "{user}");
    for (is_old, reply) in others {
        assert!(may_follow(reply, first, *target, *is_old), "{user}: {reply:?} after {first:?}");
    }
}

/// Whether a copy of a submit may get `reply`, once another has got `first`.
fn may_follow(reply: &Reply, first: &Reply, target: Target, is_old: bool) -> bool {
    match (target.route, &*reply.summary) {
        ("lock", summary) => summary == "429 cooling-down",
        ("keyless", "409 duplicate") => true,
        _ if reply.is_refusal() => is_old && old_instance_may_refuse(target, State::Done),
        _ => reply.replays(first),
    }
}

pub async fn neither_takes_over_the_others_open_transaction(place: &Place) {
    let (old, new) = deploy(place, Setup::Rerun).await;
    let mut runs = Vec::new();
    for (extra, is_encrypted) in [
        (None, false),
        (None, true),
        (Some(Extra::Host), false),
        (Some(Extra::RepeatedField), true),
        (Some(Extra::Cookie), false),
    ] {
        let target = Target { route: "transaction", is_encrypted, extra };
        for (owner, other, other_is_old) in [(&new, &old, true), (&old, &new, false)] {
            let submit = Submit::new(target, format!("{}-{other_is_old}", target.name()), None);
            let (held, app) = (submit.doing("hold"), owner.app.clone());
            let run = tokio::spawn(async move { held.send(&app).await });
            owner.handler.holds(&submit.user).await;
            runs.push((run, submit, other, other_is_old));
        }
    }
    tokio::time::sleep(SHORT_LEASE * 3 / 2).await;
    for (_, submit, other, is_old) in &runs {
        let reply = submit.send(&other.app).await;
        let is_refused =
            if *is_old { reply.is_refusal() } else { reply.summary == "409 in-flight" };
        assert!(is_refused, "{}: {reply:?}", submit.user);
    }
    old.handler.release();
    new.handler.release();
    let count = runs.len();
    for (run, submit, other, is_old) in runs {
        let (first, user) = (run.await.unwrap(), &submit.user);
        assert_eq!(first.summary, "201", "{user}");
        let reply = submit.send(&other.app).await;
        assert!(may_follow(&reply, &first, submit.target, is_old), "{user}: {reply:?}");
        assert_eq!(other.handler.effects(user), [""; 0], "{user}");
    }
    assert_eq!(place.bookings().await.len(), count);
}
