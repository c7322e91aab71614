//! What `tower_once::testing` gives to a user's own tests.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use tower_once::testing::{TestAttempt, TestDoubt, TestError, crashes};
use tower_once::{BoxError, DoubtCause, StepError, Steps};

/// Logs each call. Its mail knows an id again, and its charges do not.
#[derive(Default)]
struct Bank {
    charges: Mutex<Vec<String>>,
    mails: Mutex<BTreeSet<String>>,
}

impl Bank {
    async fn charge(&self, id: String) -> Result<u32, BoxError> {
        self.charges.lock().unwrap().push(id);
        Ok(7)
    }

    async fn find(&self, id: String) -> Result<Option<u32>, BoxError> {
        Ok(self.charges.lock().unwrap().contains(&id).then_some(7))
    }

    async fn mail(&self, id: String) -> Result<(), BoxError> {
        self.mails.lock().unwrap().insert(id);
        Ok(())
    }

    fn counts(&self) -> (usize, usize) {
        (self.charges.lock().unwrap().len(), self.mails.lock().unwrap().len())
    }
}

async fn pay(steps: Steps, bank: &Bank) -> Result<u32, StepError> {
    let charge = steps.step("charge").check(|id| bank.find(id)).run(|id| bank.charge(id)).await?;
    steps.step("mail").repeatable().run(|id| bank.mail(id)).await?;
    Ok(charge)
}

/// The crashes after which `handler` has not charged exactly once, or has not finished.
async fn faults(handler: impl AsyncFn(Steps, &Bank) -> Result<u32, StepError>) -> Vec<String> {
    let mut faults = Vec::new();
    for crash in crashes() {
        let bank = Bank::default();
        match crash.run(|attempt| handler(attempt.steps(), &bank)).await {
            Ok(_) if bank.counts().0 == 1 => {}
            Ok(_) => faults.push(format!("{} charges after {crash}", bank.counts().0)),
            Err(error) => faults.push(error.to_string()),
        }
    }
    faults
}

#[tokio::test]
async fn a_sound_handler_gets_over_a_crash_at_every_place() {
    let proof = async {
        let mut places = Vec::new();
        for crash in crashes() {
            let bank = Bank::default();
            let charge = crash.run(|attempt| pay(attempt.steps(), &bank)).await.unwrap().unwrap();
            assert_eq!((charge, bank.counts()), (7, (1, 1)), "after {crash}");
            places.push(crash.to_string());
        }
        places
    };
    let places = [
        r#"a crash before the effect of the step "charge""#,
        r#"a crash after the effect of the step "charge""#,
        r#"a crash after the step "charge" was recorded"#,
        r#"a crash before the effect of the step "mail""#,
        r#"a crash after the effect of the step "mail""#,
        r#"a crash after the step "mail" was recorded"#,
        "a crash before the answer was stored",
    ];
    assert_eq!(tokio::spawn(proof).await.unwrap(), places);
}

#[tokio::test(start_paused = true)]
async fn an_effect_outside_the_steps_is_caught_wherever_it_is() {
    let before = faults(async |steps, bank| {
        let charge = bank.charge(String::new()).await.unwrap();
        steps.step("mail").repeatable().run(|id| bank.mail(id)).await.map(|()| charge)
    });
    assert_eq!(before.await.len(), 4);

    let twice = ["2 charges after a crash before the answer was stored"];
    let after = faults(async |steps, bank| {
        steps.step("mail").repeatable().run(|id| bank.mail(id)).await?;
        Ok(bank.charge(String::new()).await.unwrap())
    });
    assert_eq!(after.await, twice);
    assert_eq!(faults(async |_, bank| Ok(bank.charge(String::new()).await.unwrap())).await, twice);
}

#[tokio::test]
async fn a_step_that_is_not_as_safe_as_it_says_is_caught() {
    let twice = [r#"2 charges after a crash after the effect of the step "charge""#];
    let repeated = faults(async |steps, bank| {
        steps.step("charge").repeatable().run(|id| bank.charge(id)).await
    });
    assert_eq!(repeated.await, twice);
    let wrong_id = faults(async |steps, bank| {
        steps.step("charge").check(|id| bank.find(id)).run(|_| bank.charge("own".into())).await
    });
    assert_eq!(wrong_id.await, twice);
}

#[tokio::test]
async fn a_handler_that_cannot_finish_is_told_why() {
    let plain = faults(async |steps, bank| steps.step("charge").run(|id| bank.charge(id)).await);
    let plain = plain.await;
    assert_eq!(plain.len(), 2);
    assert!(plain.iter().all(|fault| fault.contains("give it a `check`")), "{plain:?}");

    // It decides by what it finds outside its steps, and so skips one that is open.
    let skipping = faults(async |steps, bank| match bank.counts().0 {
        0 => pay(steps, bank).await,
        _ => Ok(7),
    });
    assert!(skipping.await[0].contains(r#"without meeting the recorded step "charge""#));
}

#[tokio::test]
async fn a_check_that_refuses_the_handlers_own_retry_is_caught() {
    const CONFLICT: u32 = 409;
    let before_the_steps = faults(async |steps, bank| match bank.counts().0 {
        0 => pay(steps, bank).await,
        _ => Ok(CONFLICT),
    });
    let caught = before_the_steps.await;
    assert_eq!(caught.len(), 6, "every crash after the charge: {caught:?}");
    assert!(caught.iter().all(|fault| fault.contains(r#"recorded step "charge""#)), "{caught:?}");

    let in_a_step = faults(async |steps, bank| {
        let exists = async |_| Ok::<_, BoxError>(bank.counts().0 > 0);
        if steps.step("exists").repeatable().run(exists).await? {
            return Ok(CONFLICT);
        }
        pay(steps, bank).await
    });
    assert_eq!(in_a_step.await, [""; 0]);
}

/// How many crashes of [`pay`] the version `new` cannot finish. None may lead to a second charge.
async fn stranded_by(new: impl AsyncFn(Steps, &Bank) -> Result<u32, StepError>) -> usize {
    let mut stranded = 0;
    for crash in crashes() {
        let bank = Bank::default();
        let run = crash.run_across_deploy(|it| pay(it.steps(), &bank), |it| new(it.steps(), &bank));
        match run.await {
            Ok(charge) => assert_eq!((charge.unwrap(), bank.counts().0), (7, 1), "after {crash}"),
            Err(TestError::Unfinished { .. }) if bank.counts().0 <= 1 => stranded += 1,
            Err(error) => panic!("{error}"),
        }
    }
    stranded
}

#[tokio::test]
async fn a_deploy_strands_submits_unless_it_declares_its_change() {
    for (is_declared, stranded) in [(false, [7, 4]), (true, [0, 0])] {
        let by_insert = stranded_by(async |steps, bank| {
            let screen = steps.step("screen").repeatable();
            let screen = if is_declared { screen.added() } else { screen };
            screen.run(async |_| Ok::<_, BoxError>(())).await?;
            pay(steps, bank).await
        });
        let by_removal = stranded_by(async |steps, bank| {
            if is_declared {
                steps.retire("mail");
            }
            steps.step("charge").check(|id| bank.find(id)).run(|id| bank.charge(id)).await
        });
        assert_eq!([by_insert.await, by_removal.await], stranded);
    }
}

#[tokio::test]
async fn a_doubt_has_the_chosen_request_or_job() {
    let request = TestDoubt::request(http::Method::PUT, "/orders/7").key("a").label("ann");
    let doubt = request.build().await.unwrap();
    assert_eq!(
        (doubt.method(), doubt.path(), doubt.key(), doubt.label(), doubt.cause()),
        (Some("PUT"), Some("/orders/7"), Some("a"), Some("ann"), DoubtCause::LeaseLapsed)
    );
    let attempt = TestAttempt::new().key("a").build().await.unwrap();
    assert_eq!(doubt.downstream_id(), Some(attempt.downstream_id()));
    let bank = Bank::default();
    assert!(pay(doubt.steps(), &bank).await.is_err());
    assert_eq!(bank.counts(), (0, 0));

    let job = TestDoubt::job().resumable().build().await.unwrap();
    assert_eq!((job.method(), job.path(), job.downstream_id()), (None, None, None));
    assert!(TestDoubt::job().open_step("").build().await.is_err());
}

#[tokio::test]
async fn a_doubts_steps_find_what_an_attempt_with_its_key_did() {
    let new = || TestDoubt::request("POST", "/payments").key("a");
    for doubt in [new().resumable(), new().open_step("charge"), new().finished_step("charge", &7)] {
        let (bank, attempt) = (Bank::default(), TestAttempt::new().key("a").build().await.unwrap());
        bank.charge(attempt.steps().downstream_id("charge")).await.unwrap();
        let steps = doubt.build().await.unwrap().steps();
        assert_eq!((pay(steps, &bank).await.unwrap(), bank.counts()), (7, (1, 1)));
    }
}

#[tokio::test]
async fn steps_in_another_task_are_crashed_too() {
    let mut count = 0;
    for crash in crashes() {
        let bank = std::sync::Arc::new(Bank::default());
        let paid = crash.run(|attempt| {
            let bank = bank.clone();
            tokio::spawn(async move { pay(attempt.steps(), &bank).await })
        });
        assert_eq!((paid.await.unwrap().unwrap().unwrap(), bank.counts()), (7, (1, 1)));
        count += 1;
    }
    assert_eq!(count, 7);
}

#[test]
#[should_panic = "await `Crash::run`"]
fn a_crash_that_is_not_run_proves_nothing() {
    crashes().for_each(drop);
}

#[tokio::test]
async fn an_attempt_has_the_chosen_key_doubt_and_lease() {
    let first = TestAttempt::new().build().await.unwrap();
    assert!(first.key().is_none() && !first.earlier_run_in_doubt() && !first.is_lease_lost());
    assert_ne!(first.downstream_id(), TestAttempt::new().build().await.unwrap().downstream_id());

    let doubtful = TestAttempt::new().key("a").earlier_run_in_doubt().build().await.unwrap();
    assert!(doubtful.key() == Some("a") && doubtful.earlier_run_in_doubt());
    let lost = TestAttempt::new().key("a").lease_lost().build().await.unwrap();
    assert_eq!(lost.downstream_id(), doubtful.downstream_id());
    assert!(lost.is_lease_lost() && !doubtful.is_lease_lost());
    lost.lease_lost().await;
    let bank = Bank::default();
    assert!(pay(lost.steps(), &bank).await.is_err());
    assert_eq!(bank.counts(), (0, 0));
}

#[tokio::test]
async fn steps_go_on_from_the_chosen_ones() {
    let (bank, fresh) = (Bank::default(), TestAttempt::new().build().await.unwrap());
    assert_eq!((pay(fresh.steps(), &bank).await.unwrap(), bank.counts()), (7, (1, 1)));
    assert_eq!(fresh.steps().finished(), ["charge", "mail"]);

    let (bank, attempt) = (Bank::default(), TestAttempt::new().finished_step("charge", &9));
    let attempt = attempt.open_step("mail").build().await.unwrap();
    assert!(attempt.earlier_run_in_doubt());
    assert_eq!((pay(attempt.steps(), &bank).await.unwrap(), bank.counts()), (9, (0, 1)));

    for has_landed in [false, true] {
        let (bank, attempt) = (Bank::default(), TestAttempt::new().open_step("charge"));
        let steps = attempt.build().await.unwrap().steps();
        if has_landed {
            bank.charge(steps.downstream_id("charge")).await.unwrap();
        }
        assert_eq!((pay(steps, &bank).await.unwrap(), bank.counts()), (7, (1, 1)));
    }
}

#[tokio::test]
async fn steps_that_no_submit_could_have_are_refused() {
    let new = TestAttempt::new;
    let many = (0..65).fold(new(), |attempt, n| attempt.finished_step(&n.to_string(), &n));
    for (attempt, message) in [
        (new().finished_step("a", &1).open_step("a"), r#""a" is given twice"#),
        (new().open_step("a").open_step("b"), r#""b" cannot be open too"#),
        (new().open_step(""), "needs a name"),
        (new().finished_step("a", &"x".repeat(64 << 10)), "past 64 KiB"),
        (new().finished_step("a", &BTreeMap::from([((1, 2), 3)])), "is not JSON"),
        (many, r#""64" is past the limit"#),
    ] {
        let error: TestError = attempt.build().await.unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn a_whole_router_takes_the_attempt_from_the_extensions() {
    use axum::{Router, body::Body, routing::post};
    use tower::ServiceExt;

    let app = Router::new().route("/", post(async |steps: Steps| steps.finished().concat()));
    let attempt = TestAttempt::new().finished_step("charge", &9).build().await.unwrap();
    let request = http::Request::post("/").extension(attempt).body(Body::empty()).unwrap();
    let body = app.oneshot(request).await.unwrap().into_body();
    assert_eq!(axum::body::to_bytes(body, 100).await.unwrap(), "charge");
}

#[cfg(all(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod sql {
    use sqlx::{Executor, MySql, Pool, Postgres, Sqlite};
    use tower_once::Tx;
    use tower_once::store::{MySqlStore, PostgresStore, SqliteStore};
    use tower_once::testing::{crashes_on, tx_over};

    use super::*;

    macro_rules! check {
        ($database:ty, $store:ty, $url:expr) => {
            async fn book(tx: Tx<$database>) -> sqlx::Result<()> {
                tx.lock().await.unwrap().execute("INSERT INTO bookings VALUES (1)").await.map(drop)
            }
            let pool = Pool::<$database>::connect($url).await.unwrap();
            pool.execute("CREATE TABLE bookings (cents INT)").await.unwrap();
            let take = async || pool.execute("DELETE FROM bookings").await.unwrap().rows_affected();

            let mut own = pool.begin().await.unwrap();
            own.execute("INSERT INTO bookings VALUES (0)").await.unwrap();
            let tx = tx_over(own);
            book(tx.clone()).await.unwrap();
            let rows = tx.lock().await.unwrap().fetch_all("SELECT 1 FROM bookings").await;
            assert_eq!(rows.unwrap().len(), 2);
            drop(tx);
            assert_eq!(take().await, 0);

            let store = <$store>::new(pool.clone());
            let handler = async |steps: Steps| steps.step("book").transaction(book).await;
            let error = TestAttempt::new().store(store.clone()).build().await.unwrap_err();
            assert!(matches!(error, TestError::Store(_)), "there is no table yet: {error}");
            store.migrate().await.unwrap();
            for _ in 0..2 {
                let attempt = TestAttempt::new().key("a").store(store.clone()).build().await;
                handler(attempt.unwrap().steps()).await.unwrap();
                assert_eq!(take().await, 1);
            }

            let mut count = 0;
            for crash in crashes_on(store) {
                crash.run(|attempt| handler(attempt.steps())).await.unwrap().unwrap();
                assert_eq!(take().await, 1, "after {crash}");
                count += 1;
            }
            assert_eq!(count, 3);

            let crash = crashes().next().unwrap();
            let error = crash.run(|attempt| handler(attempt.steps())).await.unwrap_err();
            assert!(error.to_string().contains("give the layer a store on it"), "{error}");
        };
    }

    #[tokio::test]
    async fn on_sqlite() {
        let directory = tempfile::tempdir().unwrap();
        let url = format!("sqlite:{}/test.db?mode=rwc", directory.path().display());
        check!(Sqlite, SqliteStore, &url);
    }

    #[tokio::test]
    #[ignore = "needs mariadbd"]
    async fn on_mariadb() {
        let server = testbed::MariaDb::start().await;
        check!(MySql, MySqlStore, &server.url());
    }

    #[tokio::test]
    #[ignore = "needs postgres"]
    async fn on_postgres() {
        let server = testbed::Postgres::start().await;
        check!(Postgres, PostgresStore, &server.url());
    }
}
