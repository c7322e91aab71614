//! A handler of several effects, through errors and crashes.

use axum::Router;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode};
use tokio::time::sleep;
use tower_once::store::MemoryStore;
use tower_once::{
    BoxError, Doubt, DoubtCause, LockLayer, OnceBuilder, Resolution, StepError, Steps,
};

use super::ledger::{Ledger, is_refusal};
use super::log::Log;
use super::{GRACE, MOMENT, crash, listed, on, receipt, retry_after};
use crate::faulty::Faulty;
use crate::kit::{Handler, SECOND, keyed, order, users};

impl Ledger {
    async fn pay(&self, steps: &Steps, order: &str) -> Result<String, StepError> {
        let reserve = steps.step("reserve").no_effect_if(is_refusal);
        let seat = reserve.run(|id| self.book("reserve", id, order)).await?;
        let charge = steps.step("charge").check(|id| self.find(id));
        let charge = charge.run(|id| self.book("charge", id, order)).await?;
        steps.step("mail").repeatable().run(|id| self.book("mail", id, order)).await?;
        Ok(format!("seat {seat} charge {charge}"))
    }

    fn routes(&self) -> Router {
        let ledger = self.clone();
        let handler =
            async move |steps: Steps, headers: HeaderMap| -> Result<Response, StepError> {
                let order = headers.get("x-do").map_or("", |order| order.to_str().unwrap());
                let status = |prefix| order.strip_prefix(prefix)?.parse::<StatusCode>().ok();
                if let Some(early) = status("first-") {
                    return Ok((early, "early").into_response());
                }
                if order == "hang" {
                    std::future::pending::<()>().await;
                }
                let paid = ledger.pay(&steps, order).await?;
                Ok((status("then-").unwrap_or(StatusCode::OK), paid).into_response())
            };
        Router::new().fallback(handler)
    }

    fn behind<S>(&self, once: OnceBuilder<S>) -> Router {
        self.routes().layer(once.resumable().build().unwrap())
    }
}

const PAID: &str = "200 seat 1 charge 2";

#[tokio::test(start_paused = true)]
async fn a_step_costs_two_writes_and_has_an_id_of_its_own() {
    let (store, ledger) = (Faulty::memory(), Ledger::default());
    let app = ledger.behind(on(&store));
    assert_eq!(keyed().send(&app).await, PAID);
    assert_eq!(store.calls().len(), 2 + 3 * 2);
    assert_eq!(keyed().send(&app).await, "200 seat 1 charge 2 again");
    order().key("other").send(&app).await;
    let ids: std::collections::HashSet<_> = ledger.ids().into_iter().collect();
    assert_eq!(ids.len(), 6);
    for submit in [order(), order().to("DELETE", "/orders/7")] {
        assert_eq!(submit.send(&app).await, "400 key-missing");
    }
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_step_recovers_in_its_own_way() {
    let once_each = "reserve charge mail";
    for (step, at_once, later, booked) in [
        ("reserve-*-before", "500 in-doubt", "500 in-doubt", ""),
        ("reserve-*-after", "500 in-doubt", "500 in-doubt", "reserve"),
        ("charge-*-before", "409 in-flight", PAID, once_each),
        ("charge-*-after", PAID, "200 seat 1 charge 2 again", once_each),
        ("mail-*-before", PAID, "200 seat 1 charge 2 again", once_each),
        ("mail-*-after", PAID, "200 seat 1 charge 2 again", "reserve charge mail mail"),
    ] {
        for how in ["hangs", "fails", "panics"] {
            let (store, ledger, order) =
                (MemoryStore::new(), Ledger::default(), step.replace('*', how));
            let app = ledger.behind(on(&store));
            if how == "hangs" {
                crash(&store, keyed().doing(&order), |once| ledger.behind(once)).await;
            } else {
                let first = keyed().doing(&order).send(&app).await;
                let can_help = !step.starts_with("reserve");
                assert_eq!(
                    (&*first.summary(), retry_after(&first).is_some()),
                    ("500 in-doubt", can_help)
                );
            }
            assert_eq!(keyed().json("{}").send(&app).await, "422 key-reused");
            assert_eq!(keyed().send(&app).await, at_once, "{order}");
            sleep(GRACE).await;
            assert_eq!(keyed().send(&app).await, later, "{order}");
            assert_eq!(ledger.names(), booked, "{order}");
            let entries = ledger.ids();
            assert!(entries.len() < 4 || entries[2] == entries[3]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_harmless_error_lets_a_plain_step_run_again() {
    let ledger = Ledger::default();
    let app = ledger.behind(on(&MemoryStore::new()));
    let first = keyed().doing("reserve-is-refused-before").send(&app).await;
    assert_eq!((&*first.summary(), retry_after(&first)), ("500 in-doubt", Some(1)));
    assert_eq!(keyed().json("{}").send(&app).await, "422 key-reused");
    assert_eq!(keyed().send(&app).await, PAID);
}

#[tokio::test(start_paused = true)]
async fn after_a_step_only_a_success_or_the_handlers_own_refusal_ends_the_submit() {
    for status in [400, 402, 404, 408, 429, 499, 500, 503] {
        let ledger = Ledger::default();
        let app = ledger.behind(on(&MemoryStore::new()));
        let first = keyed().doing(&format!("then-{status}")).send(&app).await.summary();
        let retry = keyed().send(&app).await.summary();
        if status < 408 {
            assert_eq!((retry, &first[..3]), (format!("{first} again"), &*status.to_string()));
        } else {
            assert_eq!((&*first, &*retry), ("500 in-doubt", PAID));
        }
        assert_eq!(ledger.names(), "reserve charge mail");
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_has_not_met_the_recorded_steps_is_not_sent() {
    let ledger = Ledger::default();
    let app = ledger.behind(on(&MemoryStore::new()));
    assert_eq!(keyed().json("{}").doing("first-400").send(&app).await, "400 early");
    assert_eq!(keyed().doing("first-500").send(&app).await, "500 early");
    keyed().doing("mail-fails-before").send(&app).await;
    for early in ["first-200", "first-403"] {
        assert_eq!(keyed().doing(early).send(&app).await, "500 in-doubt");
    }
    assert_eq!(keyed().send(&app).await, PAID);
}

#[tokio::test(start_paused = true)]
async fn a_lock_inside_is_busy_without_ending_the_submit() {
    let (store, ledger, handler) = (MemoryStore::new(), Ledger::default(), Handler::default());
    let lock = LockLayer::builder(store.clone(), users()).build().unwrap();
    let app = ledger.routes().layer(lock.clone()).layer(on(&store).resumable().build().unwrap());
    keyed().doing("mail-fails-before").send(&app).await;
    let holder = order().doing("hold").spawn(&handler.router().layer(lock));
    handler.has_started(1).await;
    assert_eq!(keyed().send(&app).await, "409 busy");
    handler.release();
    holder.await.unwrap();
    assert_eq!(keyed().send(&app).await, PAID);
    assert_eq!(ledger.names(), "reserve charge mail");
}

#[tokio::test(start_paused = true)]
async fn a_crash_before_any_step_is_resumed() {
    let (store, ledger) = (MemoryStore::new(), Ledger::default());
    crash(&store, keyed().doing("hang"), |once| ledger.behind(once)).await;
    assert_eq!(keyed().send(&ledger.behind(on(&store))).await, PAID);
}

#[tokio::test(start_paused = true)]
async fn a_resumable_route_that_never_takes_its_steps_is_in_doubt() {
    let (handler, log) = (Handler::default(), Log::start());
    let once = on(&MemoryStore::new()).resumable().build().unwrap();
    let app = handler.router().layer(once.clone());
    for (orders, first, retry) in [
        ("500", "500 run 1", "500 in-doubt"),
        ("201", "500 in-doubt", "500 in-doubt"),
        ("done", "201 run 3", "201 run 3 again"),
    ] {
        assert_eq!(order().key(orders).doing(orders).send(&app).await, first);
        let reply = order().key(orders).send(&app).await;
        assert_eq!((&*reply.summary(), retry_after(&reply)), (retry, None));
    }
    log.assert_line(&["ERROR", "without taking its `Steps`", "put its effects in steps"]);
    assert_eq!(order().send(&handler.behind(once.to_builder())).await, "201 run 4");
}

#[tokio::test(start_paused = true)]
async fn no_effect_speaks_of_the_open_step_alone() {
    let (store, ledger) = (MemoryStore::new(), Ledger::default());
    let (app, operator) = (ledger.behind(on(&store)), on(&store).build().unwrap());
    keyed().doing("reserve-fails-before").send(&app).await;
    sleep(GRACE).await;
    operator.resolve(&listed(&operator).await[0].record_id(), Resolution::NoEffect).await.unwrap();
    assert!(listed(&operator).await.is_empty());
    assert_eq!(keyed().json("{}").send(&app).await, "422 key-reused");

    keyed().doing("charge-fails-before").send(&app).await;
    let doubt = listed(&operator).await.remove(0);
    let steps = doubt.steps();
    assert_eq!((doubt.cause(), steps.open()), (DoubtCause::Unfinished, Some("charge".into())));
    assert_eq!(
        (steps.get("reserve").unwrap(), steps.get::<u8>("charge").unwrap()),
        (Some(1), None)
    );
    let refused = steps.step("refund").run(|id| ledger.book("refund", id, "")).await.unwrap_err();
    assert!(refused.to_string().contains("only in a resumable layer's reconciler"));
    sleep(GRACE).await;
    operator.resolve_doubt(&doubt, Resolution::NoEffect).await.unwrap();
    let steps = listed(&operator).await[0].steps();
    assert_eq!((steps.finished(), steps.open()), (vec!["reserve".to_owned()], None));

    let reruns = on(&store).on_doubt(tower_once::OnDoubt::Rerun);
    assert_eq!(keyed().send(&Handler::default().behind(reruns)).await, "500 in-doubt");
    assert_eq!(keyed().send(&app).await, PAID);
    assert_eq!(ledger.names(), "reserve charge mail");
}

#[tokio::test(start_paused = true)]
async fn the_sweep_finishes_or_undoes_a_submit_once_its_client_is_away() {
    for (undoes, answer, booked) in [
        (false, "200 finished again", "reserve charge mail"),
        (true, "200 undone again", "reserve release"),
    ] {
        let (store, ledger) = (MemoryStore::new(), Ledger::default());
        let shared = ledger.clone();
        let reconcile = move |doubt: Doubt| {
            let (ledger, steps) = (shared.clone(), doubt.steps());
            async move {
                if !undoes {
                    ledger.pay(&steps, "").await?;
                    return Ok::<_, BoxError>(receipt("finished"));
                }
                if steps.open().is_some() {
                    return Ok(Resolution::NoEffect);
                }
                steps.get::<usize>("reserve")?;
                steps.step("release").run(|id| ledger.book("release", id, "")).await?;
                Ok(receipt("undone"))
            }
        };
        let once = on(&store).resumable().reconcile("rides", reconcile).build().unwrap();
        let app = ledger.routes().layer(once.clone());
        keyed().doing("charge-fails-before").send(&app).await;
        sleep(GRACE - SECOND).await;
        assert_eq!(keyed().send(&app).await, "409 in-flight");
        sleep(GRACE - MOMENT).await;
        assert_eq!((once.sweep().await.unwrap().left, ledger.names()), (1, "reserve".into()));
        for _ in 0..2 {
            sleep(SECOND).await;
            once.sweep().await.unwrap();
        }
        assert_eq!(keyed().send(&app).await, answer);
        assert_eq!(ledger.names(), booked);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lock_that_is_refused_after_a_step_leaves_the_submit_to_be_resumed() {
    let (store, ledger, holder) = (MemoryStore::new(), Ledger::default(), Handler::default());
    let lock = LockLayer::builder(store.clone(), users()).build().unwrap();
    let held = order().doing("hold").spawn(&holder.router().layer(lock.clone()));
    holder.has_started(1).await;
    let effects = ledger.clone();
    let handler = async move |steps: Steps| {
        effects.follow(&steps, "charge!", "").await?;
        Ok::<_, StepError>(match lock.run("ann", |_| effects.follow(&steps, "book!", "")).await {
            Ok(booked) => booked.map(|()| StatusCode::CREATED)?,
            Err(_) => StatusCode::CONFLICT,
        })
    };
    let app = Router::new().fallback(handler).layer(on(&store).resumable().build().unwrap());
    for _ in 0..2 {
        let reply = keyed().send(&app).await;
        assert_eq!((&*reply.summary(), retry_after(&reply)), ("500 in-doubt", Some(1)));
    }
    holder.release();
    held.await.unwrap();
    assert_eq!(keyed().send(&app).await, "201 ");
    assert_eq!(ledger.names(), "charge book");
}

#[tokio::test(start_paused = true)]
async fn each_step_has_a_span_inside_that_of_its_request() {
    let log = Log::start();
    let handler = async |steps: Steps| {
        for name in ["charge", "mail"] {
            let call = async |_| {
                sleep(SECOND).await;
                tracing::info!("the {name} has answered");
                std::io::Result::Ok(())
            };
            steps.step(name).run(call).await?;
        }
        Ok::<_, StepError>(())
    };
    let once = on(&MemoryStore::new()).resumable().build().unwrap();
    assert_eq!(keyed().send(&Router::new().fallback(handler).layer(once)).await, "200 ");
    for name in ["charge", "mail"] {
        let span = format!(r#"}}:tower_once_step{{step="{name}"}}: "#);
        log.assert_line(&["record_id=", &span, &format!("the {name} has answered")]);
    }
}
