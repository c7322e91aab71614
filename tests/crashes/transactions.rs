//! Transaction steps. This is compiled once for each database.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::{BoxFuture, ready};
use futures_util::{FutureExt, TryStreamExt};
use sqlx::{AssertSqlSafe, Database, Executor, Pool, query_as};
use testbed::eventually;
use tokio::sync::{Notify, mpsc};
use tokio::time::sleep;
use tower_once::testing::TestAttempt;
use tower_once::{BoxError, StepError, Steps, Tx};

use super::{Db, OtherDb, SqlStore, allow_commits};
use crate::everywhere;
use crate::fuse::Fuse;
use crate::submit::{Kind, PATIENCE, Reply, Rows, Submit, random_text};

type Hook = Box<dyn Fn(Tx<Db>) -> BoxFuture<'static, ()> + Send + Sync>;

struct Table {
    pool: Pool<Db>,
    /// Runs in this step's transaction, after its row is written, on its first run only.
    hook: Option<(&'static str, Hook)>,
    runs_of_hooked_step: AtomicUsize,
}

impl Rows for Table {
    fn step<'a>(
        &'a self,
        steps: &'a Steps,
        key: &'a str,
        name: &'static str,
        fuse: &'a Fuse,
    ) -> BoxFuture<'a, Result<String, StepError>> {
        let write = move |tx: Tx<Db>| async move {
            fuse.pass("before a row");
            let value = random_text();
            let insert = format!("INSERT INTO effects VALUES ('{key}', '{name}', '{value}')");
            tx.lock().await?.execute(AssertSqlSafe(insert)).await?;
            fuse.pass("before a commit");
            if let Some((_, hook)) = self.hook.as_ref().filter(|(step, _)| *step == name)
                && self.runs_of_hooked_step.fetch_add(1, SeqCst) == 0
            {
                hook(tx).await;
            }
            Ok::<_, BoxError>(value)
        };
        let step = steps.step(name).transaction(write);
        step.map(|value| value.inspect(|_| fuse.pass("after a commit"))).boxed()
    }

    fn of<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Vec<(String, String)>> {
        let select =
            AssertSqlSafe(format!("SELECT step, text FROM effects WHERE submit = '{key}'"));
        query_as(select).fetch_all(&self.pool).map(Result::unwrap).boxed()
    }
}

pub struct Bench {
    pool: Pool<Db>,
    store: SqlStore,
}

/// How a commit went whose reply was lost.
#[derive(Debug)]
pub struct Unheard {
    /// `None` if the instance died.
    pub first: Option<Reply>,
    pub runs: usize,
}

impl Bench {
    pub async fn new(pool: Pool<Db>) -> Self {
        let table = "CREATE TABLE effects (submit VARCHAR(16), step VARCHAR(1), text VARCHAR(16))";
        pool.execute(table).await.unwrap();
        let store = SqlStore::new(pool.clone());
        store.migrate().await.unwrap();
        Self { pool, store }
    }

    pub async fn run(&self) {
        everywhere::crash(Arc::new(self.store.clone()), Some(self.table(None))).await;
        self.a_step_that_outlasts_the_lease_commits().await;
        for dies in [false, true] {
            self.a_step_that_commits_by_hand_is_never_run_again(dies).await;
        }
        self.the_wrong_database_names_the_cure().await;
    }

    fn table(&self, hook: Option<(&'static str, Hook)>) -> Arc<Table> {
        Arc::new(Table { pool: self.pool.clone(), hook, runs_of_hooked_step: 0.into() })
    }

    fn hooked(&self, step: &'static str, hook: Hook) -> (Arc<Submit>, Arc<Table>) {
        let (store, table) = (Arc::new(self.store.clone()), self.table(Some((step, hook))));
        (Submit::new([Kind::Transaction; 4], store, Some(table.clone())), table)
    }

    async fn a_step_that_outlasts_the_lease_commits(&self) {
        const SHORT: Duration = Duration::from_millis(500);
        let (lapsed, go_on) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        let signals = (lapsed.clone(), go_on.clone());
        let linger: Hook = Box::new(move |_| {
            let (lapsed, go_on) = signals.clone();
            Box::pin(async move {
                sleep(3 * SHORT).await;
                lapsed.notify_one();
                go_on.notified().await;
            })
        });
        let ((submit, table), fuse) = (self.hooked("b", linger), Arc::default());
        // A slow machine can lose so short a lease between the steps.
        let first = eventually("the submit finishes", || async {
            let reply = submit.send_to(submit.builder(&fuse).lease(SHORT), &fuse).await;
            Some(reply).filter(|reply| !reply.may_retry)
        });
        let duplicate = async {
            lapsed.notified().await;
            // On SQLite it may have to wait for the one writer.
            let is_embedded = Db::NAME == "SQLite";
            let builder =
                submit.builder(&fuse).store_timeout(if is_embedded { SHORT } else { PATIENCE });
            let reply = submit.send_to(builder, &fuse).await;
            let has_waited = is_embedded && reply.code == "store-unavailable";
            assert!(reply.code == "in-flight" || has_waited, "{reply:?}");
            go_on.notify_one();
        };
        let (first, ()) = tokio::join!(first, duplicate);
        submit.assert_finished(first, "a long transaction").await;
        assert_eq!(table.runs_of_hooked_step.load(SeqCst), 1);
    }

    async fn a_step_that_commits_by_hand_is_never_run_again(&self, dies: bool) {
        let fuse = Arc::<Fuse>::default();
        let own = Arc::clone(&fuse);
        let commit: Hook = Box::new(move |tx| {
            let fuse = Arc::clone(&own);
            Box::pin(async move {
                let mut connection = tx.lock().await.unwrap();
                allow_commits(&mut connection).await;
                connection.execute("COMMIT").await.unwrap();
                if dies {
                    fuse.blow();
                    fuse.pass("after its own commit");
                }
            })
        });
        let (submit, table) = self.hooked("b", commit);
        tokio::select! {
            () = fuse.blown() => {}
            reply = submit.send_to(submit.builder(&fuse), &fuse) => {
                assert_eq!((&*reply.code, reply.may_retry), ("in-doubt", false));
            }
        }
        let record = fuse.state.lock().record.unwrap();
        for _ in 0..2 {
            assert_eq!(submit.retry(record).await.code, "in-doubt");
        }
        assert_eq!(submit.effects().await.0, "ab");
        assert_eq!(table.runs_of_hooked_step.load(SeqCst), 1);

        let layer = submit.builder(&Arc::default()).build().unwrap();
        let doubts: Vec<_> = layer.doubts().try_collect().await.unwrap();
        let steps = doubts.iter().find(|doubt| doubt.record_id() == record).unwrap().steps();
        assert_eq!((steps.finished(), steps.open()), (vec!["a".into()], Some("b".into())));
    }

    async fn the_wrong_database_names_the_cure(&self) {
        let runs = AtomicUsize::new(0);
        let count = |_: Tx<OtherDb>| ready(Ok::<_, BoxError>(runs.fetch_add(1, SeqCst)));
        for attempt in [TestAttempt::new().store(self.store.clone()), TestAttempt::new()] {
            let steps = attempt.build().await.unwrap().steps();
            let error = steps.step("a").transaction(count).await.unwrap_err();
            let cure = format!("takes a `Tx` of {}: give the layer a store on it", OtherDb::NAME);
            assert!(error.to_string().contains(&cure), "{error}");
        }
        assert_eq!(runs.load(SeqCst), 0);
    }

    /// The first instance has `pool`. Just before `step` commits, `snare` is awaited, and gives
    /// the future that deals with that commit. The submit must finish whatever that does.
    pub async fn lose_a_commits_reply(
        &self,
        (pool, store_timeout): (Pool<Db>, Duration),
        step: &'static str,
        dies: bool,
        snare: impl Fn() -> BoxFuture<'static, BoxFuture<'static, ()>> + Send + Sync + 'static,
    ) -> Unheard {
        let (fuse, (sender, mut snared)) = (Arc::<Fuse>::default(), mpsc::unbounded_channel());
        let own = Arc::clone(&fuse);
        let hook: Hook = Box::new(move |_| {
            // The commit does not pass the fuse, so it is the last that this instance does.
            if dies {
                own.blow();
            }
            let sender = sender.clone();
            snare().map(move |rest| assert!(sender.send(rest).is_ok())).boxed()
        });
        let (submit, table) = self.hooked(step, hook);
        let builder = submit.builder_on(Arc::new(SqlStore::new(pool)), &fuse);
        let mut first = tokio::spawn(submit.send_to(builder.store_timeout(store_timeout), &fuse));
        let first = tokio::select! {
            biased;
            rest = snared.recv() => {
                rest.unwrap().await;
                if dies { None } else { Some(first.await.unwrap()) }
            }
            reply = &mut first => Some(reply.unwrap()),
        };
        // A client that heard "failed" would pay again with a new key.
        assert!(first.as_ref().is_none_or(|reply| reply.may_retry || reply.status == 200));

        let record = fuse.state.lock().record.unwrap();
        let reply = submit.retry(record).await;
        submit.assert_finished(reply, &format!("{step} unheard, dies: {dies}")).await;
        Unheard { first, runs: table.runs_of_hooked_step.load(SeqCst) }
    }
}
