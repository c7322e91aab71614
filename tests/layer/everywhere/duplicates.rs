//! Which requests run, and what the others get.

use testbed::eventually;
use tokio::task::JoinSet;

use crate::kit::{Handler, SECOND, Server, Stores, count, keyed, order};

pub async fn a_hundred_keyed_copies_on_two_instances_run_once(stores: Stores) {
    let handler = Handler::default();
    let first = Server::start(handler.behind(stores.once(0))).await;
    let second = Server::start(handler.behind(stores.once(1))).await;
    let servers = [&first, &second].into_iter().cycle().take(100);
    let mut copies: JoinSet<_> =
        servers.map(|server| server.send(&keyed().doing("hold"))).collect();

    for _ in 0..99 {
        let reply = copies.join_next().await.unwrap().unwrap();
        assert_eq!(reply, "409 in-flight");
        assert_eq!(reply.headers["retry-after"], "1");
    }
    handler.release();
    assert_eq!(copies.join_next().await.unwrap().unwrap(), "201 run 1");
    assert_eq!(first.send(&keyed()).await, "201 run 1 again");
    assert_eq!(second.send(&keyed()).await, "201 run 1 again");
    assert_eq!(handler.runs(), 1);
}

pub async fn two_users_with_one_key_each_get_their_own(stores: Stores) {
    let handler = Handler::default();
    let app = handler.behind(stores.once(0));
    assert_eq!(keyed().user("ann").send(&app).await, "201 run 1");
    assert_eq!(keyed().user("bob").send(&app).await, "201 run 2");
    assert_eq!(keyed().user("ann").send(&app).await, "201 run 1 again");
    assert_eq!(keyed().user("bob").send(&app).await, "201 run 2 again");
    assert_eq!(handler.runs(), 2);
}

pub async fn a_retry_right_after_the_response_is_a_replay(stores: Stores) {
    let handler = Handler::default();
    let server = Server::start(handler.behind(stores.once(0))).await;
    let other = handler.behind(stores.once(1));
    for run in 1..=40 {
        let submit = order().key(run.to_string());
        assert_eq!(server.send(&submit).await, &*format!("201 run {run}"));
        assert_eq!(submit.send(&other).await, &*format!("201 run {run} again"));
    }
    assert_eq!(handler.runs(), 40);
}

pub async fn respelled_payloads_are_duplicates_and_changed_ones_are_not(stores: Stores) {
    let handler = Handler::default();
    let app = handler.behind(stores.once(0).window(60 * SECOND));
    let upload = |boundary: &str, file: &str| {
        let part = "Content-Disposition: form-data; name=\"scan\"; filename=\"a.bin\"";
        let body = format!("--{boundary}\r\n{part}\r\n\r\n{file}\r\n--{boundary}--\r\n");
        order().body(&format!("multipart/form-data; boundary={boundary}"), body)
    };
    assert_eq!(upload("one", "abc").send(&app).await, "201 run 1");
    assert_eq!(upload("another", "abc").send(&app).await, "409 duplicate");
    assert_eq!(upload("one", "abd").send(&app).await, "201 run 2");

    let spaced = r#"{ "to": "bob", "amount": 10 }"#;
    assert_eq!(keyed().json(spaced).send(&app).await, "201 run 3");
    assert_eq!(keyed().json(r#"{"amount":10,"to":"bob"}"#).send(&app).await, "201 run 3 again");
    assert_eq!(keyed().json(r#"{"amount":11,"to":"bob"}"#).send(&app).await, "422 key-reused");
    assert_eq!((handler.runs(), handler.body(3)), (3, spaced.into()));
}

pub async fn a_failed_run_can_be_retried(stores: Stores) {
    let handler = Handler::default();
    let apps = [0, 1].map(|instance| handler.behind(stores.once(instance).wait(60 * SECOND)));
    assert_eq!(keyed().json("{}").doing("400").send(&apps[0]).await, "400 run 1");

    let replies = keyed().copies(20, &apps).join_all().await;
    assert_eq!((count(&replies, "201 run 2"), count(&replies, "201 run 2 again")), (1, 19));
    assert_eq!(handler.runs(), 2);
}

pub async fn content_is_forgotten_after_its_window(stores: Stores) {
    let handler = Handler::default();
    let app = handler.behind(stores.once(0).window(SECOND / 5));
    assert_eq!(order().send(&app).await, "201 run 1");
    eventually("it runs again", || async {
        (order().send(&app).await == "201 run 2").then_some(())
    })
    .await;
    assert_eq!(handler.runs(), 2);
}
