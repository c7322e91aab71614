//! What an encrypting layer stores, and that it answers as any other does.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt};
use http::Response;
use parking_lot::Mutex;
use tower_once::store::{MemoryStore, Store, StoreFuture, Written};
use tower_once::{
    Attempt, Doubt, Identity, JobFailure, Keyring, OnceBuilder, RecordId, Resolution, StepError,
    Steps,
};

use crate::hooked::{Call, Hooked, Hooks};
use crate::kit::{Handler, SECOND, Stores, count, form, keyed, once, order};
use crate::raw::{self, CARD, holds};

pub fn keyring() -> Keyring {
    Keyring::new([1; 32])
}

fn sealed(stores: &Stores) -> OnceBuilder<Arc<dyn Store>> {
    stores.once(0).encrypt(keyring())
}

pub async fn run(stores: &Stores) {
    no_state_shows_a_secret(&stores.within("states")).await;
    content_has_a_keyed_id(&stores.within("content")).await;
    a_token_is_spent_once(&stores.within("token")).await;
    a_double_click_gets_encrypted_cookies(stores.within("cookies")).await;
    the_host_and_the_order_of_fields_are_compared(&stores.within("origin")).await;
    renewals_and_racing_copies_run_once(&stores.within("race")).await;
    a_sweep_finds_and_settles_a_doubt(&stores.within("sweep")).await;
    a_job_is_sealed(stores).await;
    let builder = sealed(&stores.within("erase sealed"));
    crate::erasing::erasing_keeps_the_fact_the_payload_and_the_expiry(stores, builder).await;
}

/// The values of one submit with steps: pending, in doubt and done.
async fn states(stores: &Stores, builder: OnceBuilder<Arc<dyn Store>>, key: &str) -> [Bytes; 3] {
    let (handler, charges) = (Handler::default(), Handler::default());
    let counters = (handler.clone(), charges.clone());
    let pay = async move |attempt: Attempt, steps: Steps| {
        let (run, (handler, charges)) = (counters.0.count(Some(attempt)), &counters);
        let charge = async |_| {
            charges.count(None);
            Ok::<_, io::Error>(CARD.to_owned())
        };
        let card: String = steps.step("charge").run(charge).await?;
        let mail = async |_| {
            charges.count(None);
            handler.held().await;
            if run == 1 { Err(io::Error::other("no answer")) } else { Ok(()) }
        };
        steps.step("mail").repeatable().run(mail).await?;
        Ok::<_, StepError>(card)
    };
    let once = builder.resumable().label(|_| Some("customer 7".to_owned())).build().unwrap();
    let (app, submit) = (Router::new().fallback(pay).layer(once), keyed().key(key));

    let first = submit.spawn(&app);
    charges.has_started(2).await;
    let id = handler.attempt(1).record_id();
    let pending = raw::value(stores, id).await;
    assert_eq!(submit.send(&app).await, "409 in-flight");
    handler.release();
    assert_eq!(first.await.unwrap().record_id(), id);
    let in_doubt = raw::value(stores, id).await;
    assert_eq!(submit.send(&app).await.summary(), format!("200 {CARD}"));
    assert_eq!(submit.send(&app).await.summary(), format!("200 {CARD} again"));
    assert_eq!(submit.clone().json("{}").send(&app).await, "422 key-reused");
    assert_eq!(charges.runs(), 3, "one charge, and two tries of the mail");
    [pending, in_doubt, raw::value(stores, id).await]
}

async fn no_state_shows_a_secret(stores: &Stores) {
    let plain = states(stores, stores.once(0), "the-key-1").await;
    let sealed = states(stores, sealed(stores), "the-key-2").await;
    let texts = [CARD, "charge", "customer 7", "/orders", "the-key", "states"];
    for secret in texts.map(Bytes::from).into_iter().chain([raw::digest(&plain[0])]) {
        assert!(plain.iter().any(|value| holds(value, &secret)), "{secret:?} is never stored");
        assert!(!sealed.iter().any(|value| holds(value, &secret)), "{secret:?} is in the clear");
    }
}

async fn content_has_a_keyed_id(stores: &Stores) {
    let handler = Handler::default();
    let other = stores.once(0).encrypt(Keyring::new([2; 32]));
    for (builder, run) in [stores.once(0), sealed(stores), other].into_iter().zip(1..) {
        let app = handler.behind(builder.window(600 * SECOND));
        assert_eq!(order().send(&app).await.summary(), format!("201 run {run}"));
        assert_eq!(order().send(&app).await, "409 duplicate");
    }
    assert_ne!(handler.attempt(1).record_id(), handler.attempt(2).record_id());
    let twin = stores.once(1).encrypt(keyring().also_reading([2; 32]));
    let twin = handler.behind(twin.identity(Identity::Content));
    assert_eq!(order().send(&twin).await, "201 run 2 again");
}

async fn a_token_is_spent_once(stores: &Stores) {
    let once = sealed(stores).identity(Identity::Token).build().unwrap();
    let (handler, token) = (Handler::default(), once.issue_token(&order().head()).await.unwrap());
    let app = handler.router().layer(once);
    assert_eq!(form(&token, "tea").doing("failed").send(&app).await, "201 run 1");
    assert_eq!(form(&token, "tea").send(&app).await, "201 run 2");
    assert_eq!(form(&token, "tea").send(&app).await, "201 run 2 again");
    assert_eq!(form(&token, "gin").send(&app).await, "422 key-reused");
    assert!(!holds(&raw::value(stores, handler.attempt(2).record_id()).await, "run 2"));
}

/// Reads back all that is written, since cookies are gone in seconds.
struct Copies(Arc<dyn Store>, Mutex<Vec<Bytes>>);

impl Hooks for Copies {
    fn write(&self, id: RecordId, call: Call<Written>) -> StoreFuture<'_, Written> {
        Box::pin(async move {
            let (written, entry) = (call.await?, self.0.read(id).await?);
            self.1.lock().extend(entry.map(|entry| entry.value));
            Ok(written)
        })
    }
}

async fn a_double_click_gets_encrypted_cookies(mut stores: Stores) {
    let copies = Arc::new(Copies(Arc::clone(&stores.handles[0]), Mutex::default()));
    stores.handles[0] = Arc::new(Hooked::new(Arc::clone(&copies.0), Arc::clone(&copies)));
    let handler = Handler::default();
    for (builder, is_readable) in [(stores.once(0), true), (sealed(&stores), false)] {
        let app = handler.behind(builder.window(600 * SECOND));
        // A loaded machine can take a second between two clicks, and then another form is tried.
        loop {
            let path = format!("/forms/{}", handler.runs());
            let (submit, start) = (order().to("POST", &path).doing("303 cookies"), Instant::now());
            let (first, second) = (submit.send(&app).await, submit.send(&app).await);
            if start.elapsed() < SECOND * 9 / 10 {
                assert_eq!(second.summary(), first.summary() + " again");
                assert_eq!((second.cookies(), first.cookies().len()), (first.cookies(), 2));
                break;
            }
        }
        let values = std::mem::take(&mut *copies.1.lock());
        assert_eq!(values.iter().any(|value| holds(value, "session=secret")), is_readable);
    }
}

async fn the_host_and_the_order_of_fields_are_compared(stores: &Stores) {
    let handler = Handler::default();
    let app = handler.behind(sealed(stores));
    for (ending, elsewhere, retry) in
        [("201", "409 duplicate", "201 run 1 again"), ("500", "500 in-doubt", "500 in-doubt")]
    {
        let submit = keyed().key(ending).header("host", "a.example").doing(ending);
        let submit = submit.to("POST", "/orders?id=1&gift=on&id=2");
        submit.send(&app).await;
        assert_eq!(submit.clone().header("host", "b.example").send(&app).await, elsewhere);
        let reordered = submit.clone().to("POST", "/orders?id=1&id=2&gift=on");
        assert_eq!(reordered.send(&app).await, "422 key-reused");
        assert_eq!(submit.send(&app).await, retry);
    }
    assert_eq!(handler.runs(), 2);
}

async fn renewals_and_racing_copies_run_once(stores: &Stores) {
    let handler = Handler::default();
    let builder = |instance| stores.once(instance).encrypt(keyring()).wait(60 * SECOND);
    let apps = [0, 1].map(|instance| handler.behind(builder(instance)));
    let replies = keyed().copies(8, &apps).join_all().await;
    assert_eq!((count(&replies, "201 run 1"), count(&replies, "201 run 1 again")), (1, 7));

    let app = handler.behind(builder(0).lease(3 * SECOND));
    let slow = keyed().key("slow").doing("hold").spawn(&app);
    handler.has_started(2).await;
    let id = handler.attempt(2).record_id();
    let claimed = raw::value(stores, id).await;
    let is_renewed = || async { (raw::value(stores, id).await != claimed).then_some(()) };
    testbed::eventually("the lease is renewed", is_renewed).await;
    handler.release();
    assert_eq!(slow.await.unwrap(), "201 run 2");
    assert_eq!(keyed().key("slow").send(&app).await, "201 run 2 again");
}

async fn a_sweep_finds_and_settles_a_doubt(stores: &Stores) {
    let find = async |_: Doubt| Ok(Resolution::Done(Response::new(Bytes::from(CARD))));
    let once = sealed(stores).reconcile("cards", find).build().unwrap();
    let handler = Handler::default();
    let app = handler.router().layer(once.clone());
    keyed().doing("500").send(&app).await;

    let (attempt, doubts) = (handler.attempt(1), once.doubts().try_collect::<Vec<_>>().await);
    let [doubt] = &doubts.unwrap()[..] else { panic!("there is one doubt") };
    assert_eq!((doubt.key(), doubt.downstream_id()), (Some("k"), Some(attempt.downstream_id())));
    assert_eq!(once.sweep().await.unwrap().done, 1);
    assert_eq!(keyed().send(&app).await.summary(), format!("200 {CARD} again"));
    assert!(!holds(&raw::value(stores, attempt.record_id()).await, CARD));
    assert_eq!(handler.runs(), 1);
}

async fn a_job_is_sealed(stores: &Stores) {
    let jobs = raw::jobs(stores).encrypt(keyring()).build().unwrap();
    let job = async |_| Ok::<_, JobFailure<io::Error>>(CARD.to_owned());
    assert!(!jobs.run("sealed", "k", job).await.unwrap().replayed);
    let again = jobs.run("sealed", "k", job).await.unwrap();
    assert_eq!((again.replayed, &again.value[..]), (true, CARD));
    assert!(!holds(&raw::value(stores, jobs.record_id("sealed", "k")).await, CARD));
}

#[tokio::test]
async fn a_response_that_gives_way_leaves_its_status_and_payload() {
    let store = MemoryStore::with_max_bytes(64 << 10);
    let (stores, handler) = (Stores::new(store.clone(), store), Handler::default());
    let counter = handler.clone();
    let large = async move || counter.count(None).to_string().repeat(20 << 10);
    let app = Router::new().fallback(large).layer(sealed(&stores).build().unwrap());
    let keys = ["a", "b", "c", "d", "e"];
    for key in keys {
        assert_eq!(keyed().key(key).send(&app).await.status, 200);
    }
    let mut dropped = 0;
    for key in keys {
        let reply = keyed().key(key).send(&app).await;
        assert!(reply == "409 duplicate" || reply.body.len() == 20 << 10, "{reply:?}");
        dropped += usize::from(reply == "409 duplicate");
        assert_eq!(keyed().key(key).json("{}").send(&app).await, "422 key-reused");
    }
    assert!((3..5).contains(&dropped), "{dropped} were dropped");
    assert_eq!(handler.runs(), 5);
}

#[tokio::test]
async fn a_derived_layer_seals_once_and_shares_drain() {
    let (stores, handler) = (Stores::memory(), Handler::default());
    let plain = stores.once(0).build().unwrap();
    let first = plain.to_builder().encrypt(Keyring::new([2; 32])).build().unwrap();
    let second = first.to_builder().encrypt(keyring()).build().unwrap();
    let app = handler.behind(second.to_builder().window(600 * SECOND));

    let running = order().doing("hold").spawn(&app);
    handler.has_started(1).await;
    assert!(plain.drain().now_or_never().is_none());
    handler.release();
    plain.drain().await;
    assert_eq!(running.await.unwrap(), "201 run 1");
    assert!(!holds(&raw::value(&stores, handler.attempt(1).record_id()).await, "run 1"));
    let twin = handler.behind(sealed(&stores).identity(Identity::Content));
    assert_eq!(order().send(&twin).await, "201 run 1 again");
}

#[test]
fn debug_shows_no_key() {
    let keyring = Keyring::new([171; 32]).also_reading([205; 32]);
    assert_eq!(format!("{keyring:?}"), "Keyring { keys: 2, .. }");
    let shown =
        |builder: OnceBuilder<_>| format!("{builder:?}") + &format!("{:?}", builder.build());
    assert_eq!(shown(once().encrypt(keyring)), shown(once()));
}
