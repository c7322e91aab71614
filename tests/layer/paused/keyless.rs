//! Repeats with no key. Only a double click gets the first response.

use std::time::Duration;

use tokio::time::sleep;
use tower_once::Identity;

use crate::kit::{Handler, SECOND, Stores, once, order};

const MS: Duration = Duration::from_millis(1);

#[tokio::test(start_paused = true)]
async fn a_repeat_after_the_run_is_told_that_it_did_not_run_and_is_not_asked_to_retry() {
    let handler = Handler::default();
    let app = handler.behind(once());
    let [add, remove] = ["/cart/add", "/cart/remove"].map(|path| order().to("POST", path));
    assert_eq!(add.send(&app).await, "201 run 1");
    assert_eq!(remove.send(&app).await, "201 run 2");
    for pause in [Duration::ZERO, 10 * SECOND - MS] {
        sleep(pause).await;
        let refusal = add.send(&app).await;
        assert_eq!(refusal, "409 duplicate");
        assert!(refusal.problem()["detail"].as_str().unwrap().contains("did not run"));
        assert!(!refusal.headers.contains_key("retry-after"));
    }
    sleep(2 * MS).await;
    assert_eq!(add.send(&app).await, "201 run 3");
}

#[tokio::test(start_paused = true)]
async fn waiters_in_one_queue_are_told_apart_by_when_they_came() {
    // The run ends at each point between two polls of the queue.
    for (instance, phase) in (0..2).flat_map(|it| (0..100).step_by(7).map(move |at| (it, at))) {
        let (stores, handler) = (Stores::memory(), Handler::default());
        let apps = [0, 1].map(|instance| handler.behind(stores.once(instance)));
        let first = order().doing("hold").spawn(&apps[0]);
        handler.has_started(1).await;
        let early = order().spawn(&apps[instance]);
        sleep(SECOND + phase * MS).await;
        let just_in_time = order().spawn(&apps[instance]);
        sleep(5 * MS).await;
        handler.release();
        assert_eq!(first.await.unwrap(), "201 run 1");

        assert_eq!(order().send(&apps[instance]).await, "409 duplicate", "{instance} {phase}");
        for waiter in [early, just_in_time] {
            assert_eq!(waiter.await.unwrap(), "201 run 1 again", "{instance} {phase}");
        }
        assert_eq!(handler.runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_302_or_303_is_replayed_for_one_second_from_the_end_of_its_run() {
    for status in ["200", "204", "301", "302", "303", "307", "308"] {
        let (stores, handler) = (Stores::memory(), Handler::default());
        let apps = [0, 1].map(|instance| handler.behind(stores.once(instance)));
        let first = order().doing(&format!("hold {status}")).spawn(&apps[0]);
        sleep(5 * SECOND).await;
        handler.release();
        first.await.unwrap();

        let replay = format!("{status} run 1 again");
        let at_once = if matches!(status, "302" | "303") { &replay } else { "409 duplicate" };
        for (pause, expected) in [(0, at_once), (999, at_once), (1, "409 duplicate")] {
            sleep(pause * MS).await;
            for app in &apps {
                assert_eq!(order().send(app).await, expected, "{status} after {pause} ms more");
            }
        }
        assert_eq!(handler.runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn each_guarded_method_replays_a_double_click_and_only_a_chosen_post_replays_later() {
    for (identity, method, later) in [
        (Identity::KeyOrContent, "POST", "409 duplicate"),
        (Identity::KeyOrContent, "PATCH", "409 duplicate"),
        (Identity::Content, "POST", "201 run 1 again"),
        (Identity::Content, "PUT", "409 duplicate"),
        (Identity::Content, "PATCH", "409 duplicate"),
        (Identity::Content, "DELETE", "409 duplicate"),
    ] {
        let handler = Handler::default();
        let app = handler.behind(once().identity(identity));
        let submit = order().to(method, "/balance").json(r#"{"add":5}"#).doing("hold");
        let [first, second] = [(); 2].map(|()| submit.spawn(&app));
        sleep(SECOND).await;
        handler.release();
        assert_eq!(first.await.unwrap(), "201 run 1");
        assert_eq!(second.await.unwrap(), "201 run 1 again", "{identity:?} {method}");
        sleep(9 * SECOND).await;
        assert_eq!(submit.send(&app).await, later, "{identity:?} {method}");
        assert_eq!(submit.json(r#"{"add":6}"#).send(&app).await, "201 run 2");
    }
}

#[tokio::test(start_paused = true)]
async fn a_doubt_lasts_two_minutes_or_the_window_if_that_is_longer() {
    for (window, lasts) in [(1, 120), (10, 120), (300, 300)] {
        for ending in ["500", "503", "panic"] {
            let handler = Handler::default();
            let app = handler.behind(once().window(window * SECOND));
            let first = order().doing(ending).spawn(&app).await;
            assert_eq!(first.is_err(), ending == "panic");
            sleep((lasts - 1) * SECOND).await;
            assert_eq!(order().send(&app).await, "500 in-doubt", "{window} {ending}");
            sleep(2 * SECOND).await;
            assert_eq!(order().send(&app).await, "201 run 2", "{window} {ending}");
        }
    }
}
