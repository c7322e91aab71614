//! A browser sees only the answer to its last click, so a double click gets the cookies too.

use std::time::Duration;

use tokio::time::sleep;
use tower_once::store::MemoryStore;
use tower_once::{Identity, OnceLayer, Scope};

use crate::kit::{Handler, SECOND, Stores, form, keyed, once, order, users};

const COOKIES: [&str; 2] = ["session=secret-1", "theme=dark"];
const MS: Duration = Duration::from_millis(1);

#[tokio::test(start_paused = true)]
async fn a_repeat_gets_the_cookies_while_the_run_lasts_and_for_one_second_more() {
    for (identity, status, later) in [
        (Identity::KeyOrContent, "303", "409 duplicate"),
        (Identity::Content, "200", "200 run 1 again"),
        (Identity::Token, "200", "200 run 1 again"),
        (Identity::Token, "303", "303 run 1 again"),
    ] {
        let (stores, handler) = (Stores::memory(), Handler::default());
        let layers = [0, 1].map(|at| stores.once(at).identity(identity).build().unwrap());
        let token = layers[0].issue_token(&order().head()).await.unwrap();
        let apps = layers.map(|layer| handler.router().layer(layer));
        let submit = form(&token, "tea").doing(&format!("hold {status} cookies"));
        let [first, here, elsewhere] = [0, 0, 1].map(|at| submit.spawn(&apps[at]));
        sleep(8 * SECOND).await;
        handler.release();
        assert_eq!(first.await.unwrap().cookies(), COOKIES);

        sleep(999 * MS).await;
        for repeat in [here.await.unwrap(), elsewhere.await.unwrap(), submit.send(&apps[1]).await] {
            assert_eq!(repeat, &*format!("{status} run 1 again"), "{identity:?}");
            assert_eq!(repeat.cookies(), COOKIES, "{identity:?}");
        }
        sleep(MS).await;
        let late = submit.send(&apps[1]).await;
        assert_eq!((&*late.summary(), late.cookies().len()), (later, 0), "{identity:?}");
        assert_eq!(handler.runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_names_no_person_gives_a_token_no_cookies() {
    let crowds = [
        Scope::shared(),
        Scope::host(),
        users().or(Scope::shared()),
        Scope::header("host").and(Scope::shared()),
    ];
    for scope in crowds {
        let layer = OnceLayer::builder(MemoryStore::new(), scope.clone()).identity(Identity::Token);
        let (handler, layer) = (Handler::default(), layer.build().unwrap());
        let visitor = order().without("x-user").header("host", "a.example");
        let token = layer.issue_token(&visitor.head()).await.unwrap();
        let (app, submit) = (handler.router().layer(layer), visitor.key(token.as_str()));
        let [first, second] =
            [(); 2].map(|()| submit.clone().doing("hold 303 cookies").spawn(&app));
        sleep(SECOND).await;
        handler.release();
        assert_eq!(first.await.unwrap().cookies(), COOKIES);
        for repeat in [second.await.unwrap(), submit.send(&app).await] {
            assert_eq!(repeat, "303 run 1 again");
            assert!(repeat.cookies().is_empty(), "{scope:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_refusal_no_retry_with_a_key_and_no_other_user_gets_the_cookies() {
    let app = Handler::default().behind(once());
    let at = |host: &str| order().header("host", host);
    assert_eq!(at("a.example").doing("303 cookies").send(&app).await.cookies(), COOKIES);
    keyed().doing("303 cookies").send(&app).await;
    order().json("{}").doing("cookies").send(&app).await;
    for (submit, expected) in [
        (at("b.example"), "409 duplicate"),
        (keyed(), "303 run 2 again"),
        (order().json("{}"), "409 duplicate"),
        (at("a.example").user("bob"), "201 run 4"),
    ] {
        let reply = submit.send(&app).await;
        assert_eq!((&*reply.summary(), reply.cookies().len()), (expected, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_double_click_gets_the_cookies_of_its_own_run_once() {
    for stores_cookies in [false, true] {
        let app =
            Handler::default().behind(once().window(SECOND).replay_set_cookie(stores_cookies));
        for run in 1..=2 {
            let first = order().doing("303 cookies").send(&app).await;
            assert_eq!(first.cookies()[0], format!("session=secret-{run}"));
            assert_eq!(order().send(&app).await.cookies(), first.cookies());
            sleep(2 * SECOND).await;
        }
        assert_eq!(order().doing("303").send(&app).await, "303 run 3");
        assert!(order().send(&app).await.cookies().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_with_a_key_gets_no_cookies_although_it_overlaps() {
    let handler = Handler::default();
    let app = handler.behind(once().wait(60 * SECOND));
    let [first, retry] = [(); 2].map(|()| keyed().doing("hold cookies").spawn(&app));
    sleep(SECOND).await;
    handler.release();
    assert_eq!(first.await.unwrap().cookies(), COOKIES);
    let retry = retry.await.unwrap();
    assert_eq!((&*retry.summary(), retry.cookies().len()), ("201 run 1 again", 0));
}
