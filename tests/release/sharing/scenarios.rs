//! What the two versions must agree on.

use tokio::task::JoinSet;

use crate::common::cases::{SHORT_LEASE, cases};
use crate::common::handler::Handler;
use crate::common::instance::{Submit, Version};
use crate::common::place::{Kind, Place};
pub use crate::recovery::*;
use crate::{NEW, OLD};

const SUBMITS: usize = 12;
const COPIES: usize = 6;

pub async fn a_new_instance_takes_up_what_an_old_one_left(place: &Place) {
    take_up(OLD, NEW, place).await;
}

pub async fn an_old_instance_takes_up_what_a_new_one_left(place: &Place) {
    take_up(NEW, OLD, place).await;
}

async fn take_up(first: Version, second: Version, place: &Place) {
    (first.migrate)(place.clone()).await;
    let writer = first.instance(place, &Handler::default()).await;
    let mut left = Vec::new();
    for case in cases(place.kind) {
        left.push((case, case.leave(first, &writer, place).await));
    }

    (second.migrate)(place.clone()).await;
    let handler = Handler::default();
    let reader = second.instance(place, &handler).await;
    for (case, submit) in left {
        case.retry(&submit, &reader, &handler, place).await;
    }
}

pub async fn both_race_and_each_submit_runs_once(place: &Place) {
    (OLD.migrate)(place.clone()).await;
    let handler = Handler::default();
    let apps = [OLD.instance(place, &handler).await, NEW.instance(place, &handler).await];
    let mut routes = vec!["key", "content", "token", "job", "lock"];
    routes.extend((place.kind != Kind::Redis).then_some("transaction"));

    let mut booked = Vec::new();
    for (route, number) in
        routes.into_iter().flat_map(|route| (0..SUBMITS).map(move |number| (route, number)))
    {
        // The versions take turns to issue the token, and to get the first copy.
        let submit =
            Submit::prepare(route, format!("{route}-{number:02}"), &apps[number / 2 % 2]).await;
        let send = |copy: usize| {
            let (submit, app) = (submit.named(copy), apps[(number + copy) % 2].clone());
            async move { submit.send_until_answered(&app).await }
        };
        let replies = (0..COPIES).map(send).collect::<JoinSet<_>>().join_all().await;

        let user = submit.user;
        assert_eq!(handler.runs(&user), 1, "{user}");
        let (ran, others): (Vec<_>, Vec<_>) =
            replies.iter().partition(|reply| reply.summary == "201");
        assert_eq!(ran.len(), 1, "{user}: {replies:?}");
        for other in others {
            if route == "lock" {
                assert_eq!(other.summary, "429 cooling-down", "{user}");
            } else {
                assert_eq!(other.summary, "201 again", "{user}");
                assert_eq!(
                    (&other.headers, &other.body),
                    (&ran[0].headers, &ran[0].body),
                    "{user}"
                );
            }
        }
        booked.extend((route == "transaction").then_some(user));
    }
    assert_eq!(place.bookings().await, booked);
}

pub async fn neither_takes_over_the_others_open_transaction(place: &Place) {
    (OLD.migrate)(place.clone()).await;
    let handler = Handler::default();
    let (old, new) = (OLD.instance(place, &handler).await, NEW.instance(place, &handler).await);
    let mut runs = Vec::new();
    for (user, owner, other) in [("new", new.clone(), &old), ("old", old.clone(), &new)] {
        let submit = Submit::new("transaction", user.to_owned(), None);
        let held = submit.doing("hold");
        runs.push((tokio::spawn(async move { held.send(&owner).await }), submit, other));
        handler.has_started(user).await;
    }
    tokio::time::sleep(SHORT_LEASE * 3 / 2).await;
    for (_, submit, other) in &runs {
        assert_eq!(submit.send(other).await.summary, "409 in-flight", "{}", submit.user);
    }
    handler.release();
    for (run, submit, other) in runs {
        assert_eq!(run.await.unwrap().summary, "201", "{}", submit.user);
        assert_eq!(submit.send(other).await.summary, "201 again", "{}", submit.user);
        assert_eq!(handler.runs(&submit.user), 1);
    }
    assert_eq!(place.bookings().await, ["new", "old"]);
}
