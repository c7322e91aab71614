//! Which repeats with no key are double clicks, and the cookies that those get.

use std::sync::Arc;

use axum::Router;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::task::{JoinSet, unconstrained};
use tokio::time::{Instant, sleep};
use tower_once::store::{Store, StoreFuture, Written};
use tower_once::{Identity, OnceBuilder, RecordId};

use crate::faulty::Faulty;
use crate::hooked::{Call, Hooked, Hooks};
use crate::kit::{Handler, Reply, SECOND, Stores, Submit, count, form, order};

/// No record ends and no wait runs out while a loaded machine gets through a scenario.
fn patient(stores: &Stores, instance: usize) -> OnceBuilder<Arc<dyn Store>> {
    stores.once(instance).window(120 * SECOND).wait(120 * SECOND)
}

/// Sends `copies` repeats to two instances, and ends the first run only once both have seen it.
async fn overlap(
    stores: &Stores,
    identity: Identity,
    submit: &Submit,
    copies: usize,
) -> (Vec<Reply>, Handler, [Router; 2]) {
    let (handler, mut stores) = (Handler::default(), stores.clone());
    let counted = stores.handles.clone().map(Faulty::over);
    stores.handles = counted.clone().map(|store| Arc::new(store) as _);
    let apps = [0, 1].map(|instance| handler.behind(patient(&stores, instance).identity(identity)));
    let mut replies = JoinSet::new();
    for app in apps.iter().cycle().take(1 + copies) {
        let (submit, app) = (submit.clone(), app.clone());
        let mut reply = Box::pin(async move { submit.send(&app).await });
        assert!(unconstrained(&mut reply).now_or_never().is_none());
        replies.spawn(reply);
    }
    handler.has_started(1).await;
    for store in counted {
        store.calls();
        let mut polls = 0;
        while polls < 4 {
            sleep(SECOND / 50).await;
            polls += store.calls().iter().filter(|call| **call == "read").count();
        }
    }
    handler.release();
    (replies.join_all().await, handler, apps)
}

pub async fn a_hundred_copies_that_overlap_all_get_the_one_response(stores: Stores) {
    let submit = order().doing("hold cookies");
    let (replies, handler, apps) = overlap(&stores, Identity::KeyOrContent, &submit, 99).await;
    assert_eq!((count(&replies, "201 run 1"), count(&replies, "201 run 1 again")), (1, 99));
    assert!(replies.iter().all(|reply| reply.cookies() == ["session=secret-1", "theme=dark"]));
    for app in &apps {
        let late = submit.send(app).await;
        assert_eq!((late.summary(), late.cookies().len()), ("409 duplicate".to_owned(), 0));
    }
    assert_eq!(handler.runs(), 1);
}

pub async fn copies_of_a_token_that_overlap_get_its_cookies(stores: Stores) {
    let token = stores.once(0).build().unwrap().issue_token(&order().head()).await.unwrap();
    let submit = form(&token, "tea").doing("hold cookies");
    let (replies, handler, apps) = overlap(&stores, Identity::Token, &submit, 3).await;
    assert_eq!((count(&replies, "201 run 1"), count(&replies, "201 run 1 again")), (1, 3));
    assert!(replies.iter().all(|reply| reply.cookies() == ["session=secret-1", "theme=dark"]));
    sleep(SECOND * 11 / 10).await;
    let late = submit.send(&apps[1]).await;
    assert_eq!((late.summary(), late.cookies().len()), ("201 run 1 again".to_owned(), 0));
    assert_eq!(handler.runs(), 1);
}

pub async fn a_repeat_after_the_run_is_told_that_it_did_not_run(stores: Stores) {
    let handler = Handler::default();
    let apps = [0, 1].map(|instance| handler.behind(patient(&stores, instance)));
    for (run, method) in [(1, "POST"), (3, "PATCH")] {
        let [add, remove] = ["/cart/add", "/cart/remove"].map(|path| order().to(method, path));
        assert_eq!(add.send(&apps[0]).await, &*format!("201 run {run}"));
        assert_eq!(remove.send(&apps[0]).await.status, 201);
        for app in &apps {
            assert_eq!(add.send(app).await, "409 duplicate");
        }
    }
    assert_eq!(handler.runs(), 4);
}

pub async fn a_redirect_and_its_cookies_are_replayed_for_a_second(stores: Stores) {
    let handler = Handler::default();
    let apps = [0, 1].map(|instance| handler.behind(patient(&stores, instance)));
    // A loaded machine can take a second between two clicks, and then another form is tried.
    for run in 1.. {
        let submit = order().to("POST", &format!("/forms/{run}")).doing("303 cookies");
        let start = Instant::now();
        let (first, second) = (submit.send(&apps[0]).await, submit.send(&apps[1]).await);
        if start.elapsed() < SECOND * 9 / 10 {
            assert_eq!(second, &*format!("303 run {run} again"));
            assert_eq!((second.cookies(), first.cookies().len()), (first.cookies(), 2));
            sleep(SECOND * 11 / 10).await;
            let late = submit.send(&apps[1]).await;
            assert_eq!((late.summary(), late.cookies().len()), ("409 duplicate".to_owned(), 0));
            return assert_eq!(handler.runs(), run);
        }
    }
}

#[derive(Default)]
struct WrittenIds(Mutex<Vec<RecordId>>);

impl Hooks for WrittenIds {
    fn write(&self, id: RecordId, call: Call<Written>) -> StoreFuture<'_, Written> {
        self.0.lock().push(id);
        call
    }
}

pub async fn cookies_are_kept_apart_from_the_answer_for_seconds(mut stores: Stores) {
    let (handler, written) = (Handler::default(), Arc::new(WrittenIds::default()));
    stores.handles[0] = Arc::new(Hooked::new(Arc::clone(&stores.handles[0]), Arc::clone(&written)));
    let app = handler.behind(patient(&stores, 0));
    assert_eq!(order().doing("303 cookies").send(&app).await, "303 run 1");

    let mut ids = written.0.lock().clone();
    ids.dedup();
    let [answer, cookies] = ids[..] else { panic!("there are two records, not {ids:?}") };
    let holds = |value: &[u8], text: &[u8]| value.windows(text.len()).any(|part| part == text);
    let answer = stores.handles[1].read(answer).await.unwrap().unwrap().value;
    assert!(holds(&answer, b"run 1") && !holds(&answer, b"secret"));
    let cookies = stores.handles[1].read(cookies).await.unwrap();
    assert!(cookies.is_none_or(|cookies| cookies.ttl <= 5 * SECOND));
}
