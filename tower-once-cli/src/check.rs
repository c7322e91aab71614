//! `check`: whether a service can safely keep its records in this store.

use std::io;
use std::sync::Arc;

use sqlx::{MySqlPool, PgPool, query_as};
use tokio::time::timeout;
use tower_once::store::{Scan, Store};
use tower_once::{BoxError, LockLayer, OnceLayer, RecordId, Scope};

use crate::arguments::Place;
use crate::connect::{Backend, Eviction, PATIENCE};
use crate::failure::{Failure, Status, explain};
use crate::text::{Report, counted};

const LOSS: &str = "a crash of the database can lose a record, whose submit can then run twice";

#[derive(Default)]
struct Checklist {
    report: Report,
    problems: usize,
}

impl Checklist {
    /// Runs one check, and returns whether it passed. `claim` is what a pass shows.
    async fn verify<T, E: Into<BoxError>>(
        &mut self,
        claim: &str,
        check: impl Future<Output = Result<T, E>>,
    ) -> bool {
        let problem = match timeout(PATIENCE * 2, check).await {
            Ok(Ok(_)) => {
                self.report.line(format_args!("ok       {claim}"));
                return true;
            }
            Ok(Err(error)) => explain(&*error.into()),
            Err(_) => "the store did not answer in time".to_owned(),
        };
        self.report.line(format_args!("PROBLEM  {problem}"));
        self.problems += 1;
        false
    }
}

pub async fn run(place: &Place) -> Result<(), Failure> {
    let backend = Backend::connect(place, Eviction::Tolerated).await?;
    let mut list = Checklist::default();
    list.report.line("ok       The store can be reached.");
    match &backend {
        Backend::Redis(_) | Backend::Quorum(_) => {
            // The two connections differ only in this, so a failure here is about eviction.
            let strict = Backend::connect(place, Eviction::Refused);
            let strict = async { strict.await.map_err(|it| it.message().unwrap_or_default()) };
            list.verify("Redis does not evict records.", strict).await;
        }
        Backend::Postgres(_, pool) => {
            list.verify("Commits survive a crash.", postgres_durability(pool)).await;
        }
        Backend::MySql(_, pool) => {
            list.verify("Commits survive a crash.", mysql_durability(pool)).await;
        }
        Backend::Sqlite(_) => {}
    }
    if let Backend::Quorum(quorum) = &backend {
        let lock = LockLayer::builder(quorum.clone(), Scope::shared());
        let lock = lock.store_timeout(PATIENCE).build()?;
        list.verify("A majority of the servers grants a lock.", lock.check()).await;
    }
    if let Some(store) = backend.store() {
        check_records(&mut list, &backend, store).await?;
    }
    if matches!(backend, Backend::Redis(_) | Backend::Quorum(_)) {
        list.report.paragraph(
            "Not checked: persistence and replicas. Turn on `appendonly`, and have the service \
             set `replica_acks` if Redis has replicas.",
        );
    }
    if list.problems == 0 {
        list.report.paragraph("The store is safe to use, as far as these checks can tell.");
    }
    list.report.write_to(io::stdout())?;
    if list.problems > 0 {
        let problems = counted(list.problems, "problem");
        let message = format!("the store is not safe to use: the check found {problems}");
        return Err(Failure::new(Status::Unsafe, message));
    }
    Ok(())
}

async fn check_records(
    list: &mut Checklist,
    backend: &Backend,
    store: Arc<dyn Store>,
) -> Result<(), Failure> {
    if !list.verify("Records can be read.", store.read(RecordId::from_bytes([0; 32]))).await {
        return Ok(());
    }
    let layer = OnceLayer::builder(Arc::clone(&store), Scope::shared());
    let layer = layer.store_timeout(PATIENCE).build()?;
    let writes = async {
        // The read has shown that the table exists, so `migrate` only checks the privileges.
        match backend {
            Backend::Postgres(store, _) => store.migrate().await?,
            Backend::MySql(store, _) => store.migrate().await?,
            Backend::Sqlite(store) => store.migrate().await?,
            Backend::Redis(_) | Backend::Quorum(_) => {}
        }
        layer.check().await
    };
    list.verify("A new record can be written and deleted.", writes).await;
    list.verify("Doubts can be listed.", store.scan(Scan::new(None))).await;
    Ok(())
}

async fn postgres_durability(pool: &PgPool) -> Result<(), BoxError> {
    let settings = "SELECT current_setting('fsync'), current_setting('synchronous_commit')";
    let (fsync, synchronous_commit): (String, String) = query_as(settings).fetch_one(pool).await?;
    for (name, value) in [("fsync", fsync), ("synchronous_commit", synchronous_commit)] {
        if value == "off" {
            return Err(format!("{name} is off, so {LOSS}: set {name} to on").into());
        }
    }
    Ok(())
}

async fn mysql_durability(pool: &MySqlPool) -> Result<(), BoxError> {
    const NAME: &str = "innodb_flush_log_at_trx_commit";
    let setting = "SELECT CAST(@@innodb_flush_log_at_trx_commit AS SIGNED)";
    match query_as::<_, (i64,)>(setting).fetch_one(pool).await? {
        (value @ (0 | 2),) => Err(format!("{NAME} is {value}, so {LOSS}: set it to 1").into()),
        _ => Ok(()),
    }
}
