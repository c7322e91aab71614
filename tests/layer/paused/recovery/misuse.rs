//! Steps that are used wrongly. Each gets an error that names the fix, and nothing runs.

use std::io;
use std::sync::Arc;

use axum::Router;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tower_once::store::{MemoryStore, Store};
use tower_once::{Attempt, OnceBuilder, StepError, Steps};

use super::ledger::Ledger;
use super::{DAY, listed, on, retry_after};
use crate::faulty::{Fault, Faulty};
use crate::kit::{Handler, Reply, SECOND, keyed};

type Work = fn(Steps, Ledger) -> BoxFuture<'static, Result<(), StepError>>;

/// Runs `work` in a handler that ignores its error and answers 200. Gives the reply and the error.
async fn send(once: OnceBuilder<Arc<dyn Store>>, ledger: &Ledger, work: Work) -> (Reply, String) {
    let (ledger, error) = (ledger.clone(), Arc::new(Mutex::new(String::new())));
    let seen = Arc::clone(&error);
    let handler = async move |attempt: Attempt| {
        if let Err(error) = work(attempt.steps(), ledger).await {
            *seen.lock() = error.to_string();
        }
    };
    let reply = keyed().send(&Router::new().fallback(handler).layer(once.build().unwrap())).await;
    (reply, error.lock().clone())
}

async fn book(
    steps: &Steps,
    ledger: &Ledger,
    name: &'static str,
    order: &str,
) -> Result<(), StepError> {
    steps.step(name).run(|id| ledger.book(name, id, order)).await.map(drop)
}

/// Leaves the submit unfinished, with every step before it finished.
async fn interrupt(steps: &Steps) -> Result<(), StepError> {
    let fail = async |_| Err::<(), _>(io::Error::other("down"));
    steps.step("last").no_effect_if(|_| true).run(fail).await.unwrap_err();
    panic!("as the test asked")
}

#[tokio::test(start_paused = true)]
async fn a_misused_step_does_not_run_and_its_submit_does_not_end() {
    let cases: [(Work, _, _); 7] = [
        (
            |s, l| {
                Box::pin(
                    async move { book(&s, &l, "a", "").await.and(book(&s, &l, "a", "").await) },
                )
            },
            "give each step a name of its own",
            "a",
        ),
        (
            |s, l| {
                Box::pin(async move {
                    book(&s, &l, "a", "").await?;
                    tokio::join!(biased; book(&s, &l, "b", ""), book(&s, &l, "c", "")).1
                })
            },
            "await one step at a time",
            "a",
        ),
        (
            |s, l| {
                Box::pin(async move {
                    timeout(SECOND, book(&s, &l, "a", "a-hangs-after")).await.unwrap_err();
                    book(&s, &l, "b", "").await
                })
            },
            "while \"a\" is open",
            "a",
        ),
        (
            |s, l| {
                Box::pin(async move {
                    book(&s, &l, "a", "a-fails-after").await.or(book(&s, &l, "b", "").await)
                })
            },
            "pass that on with `?`",
            "a",
        ),
        (
            |s, l| Box::pin(async move { book(&s, &l, "a", "a-fails-after").await }),
            "may have taken effect",
            "a",
        ),
        (
            |s, l| {
                Box::pin(async move { book(&s, &l, "a", "").await.and(book(&s, &l, "", "").await) })
            },
            "needs a name",
            "a",
        ),
        (
            |s, l| {
                Box::pin(async move {
                    for name in ["a", "b", "c"] {
                        book(&s, &l, name, "").await?;
                    }
                    Ok(())
                })
            },
            "past `max_steps`",
            "a b",
        ),
    ];
    for (work, fix, booked) in cases {
        let ledger = Ledger::default();
        let (reply, error) =
            send(on(&MemoryStore::new()).resumable().max_steps(2), &ledger, work).await;
        assert!(error.contains(fix), "{error}");
        assert_eq!((&*reply.summary(), retry_after(&reply)), ("500 in-doubt", None), "{fix}");
        assert_eq!(ledger.names(), booked);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deploy_may_add_a_step_at_the_end_but_a_renamed_or_retyped_one_stops() {
    let (store, ledger) = (MemoryStore::new(), Ledger::default());
    let first: Work =
        |s, l| Box::pin(async move { book(&s, &l, "a", "").await.and(interrupt(&s).await) });
    send(on(&store).resumable(), &ledger, first).await;

    let renamed: Work = |s, l| Box::pin(async move { book(&s, &l, "renamed", "").await });
    let retyped: Work = |s, _| {
        Box::pin(
            async move { s.step("a").run(async |_| io::Result::Ok(String::new())).await.map(drop) },
        )
    };
    for (work, fix) in [(renamed, "restore its name"), (retyped, "of another type")] {
        let (reply, error) = send(on(&store).resumable(), &ledger, work).await;
        assert!(reply == "500 in-doubt" && error.contains(fix), "{reply:?} {error}");
        assert_eq!(retry_after(&reply), Some(1), "another version can finish it: {fix}");
        assert_eq!(listed(&on(&store).build().unwrap()).await[0].steps().finished(), ["a"]);
    }
    let replaced: Work = |s, l| {
        Box::pin(async move {
            assert_eq!(s.get("a")?, Some(1));
            book(&s, &l, "b", "").await
        })
    };
    assert_eq!(send(on(&store).resumable(), &ledger, replaced).await.0, "200 ");
    assert_eq!(ledger.names(), "a b");
}

#[tokio::test(start_paused = true)]
async fn a_value_that_is_too_large_stops_a_later_run_and_the_step_never_runs_again() {
    let (store, ledger) = (MemoryStore::new(), Ledger::default());
    let work: Work = |s, l| {
        Box::pin(async move {
            let large = async |id| l.book("a", id, "").await.map(|_| "x".repeat(64 << 10));
            assert_eq!(s.step("a").repeatable().run(large).await?.len(), 64 << 10);
            interrupt(&s).await
        })
    };
    assert_eq!(send(on(&store).resumable(), &ledger, work).await.1, "");
    sleep(DAY / 100).await;
    let (reply, error) = send(on(&store).resumable(), &ledger, work).await;
    assert!(reply == "500 in-doubt" && error.contains("raise `max_step_values`"), "{error}");
    assert_eq!(ledger.names(), "a");
}

#[tokio::test(start_paused = true)]
async fn steps_need_a_resumable_layer() {
    let (store, ledger, handler) = (MemoryStore::new(), Ledger::default(), Handler::default());
    let work: Work = |s, l| Box::pin(async move { book(&s, &l, "a", "").await });
    let (_, error) = send(on(&MemoryStore::new()), &ledger, work).await;
    assert!(error.contains("call `resumable()`"), "{error}");

    let counted = handler.clone();
    let routes = Router::new().fallback(async move |_: Steps| counted.count(None).to_string());
    for app in [routes.clone(), routes.clone().layer(on(&store).build().unwrap())] {
        assert_eq!(keyed().send(&app).await, "500 misconfigured");
    }
    assert_eq!(keyed().send(&routes.layer(on(&store).resumable().build().unwrap())).await, "200 1");
    assert_eq!(ledger.names(), "");
}

#[tokio::test(start_paused = true)]
async fn steps_that_outlive_their_run_do_nothing() {
    let (ledger, handler) = (Ledger::default(), Handler::default());
    keyed().send(&handler.behind(on(&MemoryStore::new()).resumable())).await;
    let error = book(&handler.attempt(1).steps(), &ledger, "a", "").await.unwrap_err();
    assert!(error.to_string().contains("await every step in the handler"), "{error}");
    assert_eq!((error.step(), ledger.names()), ("a", String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_step_waits_for_its_write_and_a_success_for_its_own() {
    for (fault, before, booked) in
        [(Fault::LoseReply, "a", ""), (Fault::Down, "a", ""), (Fault::Down, "end", "a")]
    {
        let (store, ledger) = (Faulty::memory(), Ledger::default());
        let (link, effects) = (store.clone(), ledger.clone());
        let handler = async move |steps: Steps, headers: http::HeaderMap| {
            let fail_at =
                |place| (headers.contains_key("x-do") && before == place).then(|| link.set(fault));
            fail_at("a");
            book(&steps, &effects, "a", "").await?;
            fail_at("end");
            Ok::<_, StepError>("paid")
        };
        let once = on(&store).resumable().build().unwrap();
        let app = Router::new().fallback(handler).layer(once.clone());
        let first = keyed().doing("fault").send(&app).await;
        assert_eq!((&*first.summary(), retry_after(&first)), ("500 in-doubt", Some(1)));
        assert_eq!(ledger.names(), booked);
        store.set(Fault::None);
        once.drain().await;
        assert!(keyed().send(&app).await.summary().starts_with("200 paid"));
        assert_eq!(ledger.names(), "a");
    }
}

#[tokio::test(start_paused = true)]
async fn two_steps_at_once_before_any_effect_leave_the_key_free() {
    let (store, ledger) = (MemoryStore::new(), Ledger::default());
    let effects = ledger.clone();
    let passes_the_error_on = async move |steps: Steps| {
        tokio::try_join!(book(&steps, &effects, "a", ""), book(&steps, &effects, "b", "")).map(drop)
    };
    let once = on(&store).resumable().build().unwrap();
    let app = Router::new().fallback(passes_the_error_on).layer(once.clone());
    assert_eq!(keyed().send(&app).await, "500 misconfigured");

    let ignores_it: Work = |s, l| {
        Box::pin(
            async move { tokio::join!(biased; book(&s, &l, "a", ""), book(&s, &l, "b", "")).1 },
        )
    };
    let (reply, error) = send(on(&store).resumable(), &ledger, ignores_it).await;
    assert!(reply == "500 misconfigured" && error.contains("one step at a time"), "{error}");
    assert!(listed(&once).await.is_empty());
    assert_eq!(keyed().json("{}").send(&ledger.app("a! b!", on(&store))).await, "200 paid");
    assert_eq!(ledger.names(), "a b");
}
