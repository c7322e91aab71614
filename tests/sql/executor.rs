//! Queries that run on `&tx`.

use std::sync::Arc;

use futures_util::TryStreamExt;
use http::StatusCode;
use sqlx::{Executor, SqlStr, query, query_scalar};
use tokio::sync::Mutex;
use tower_once::{Tx, TxError};

use super::Db;
use super::ledger::Ledger;
use crate::client::submit;

scenarios!(queries_on_the_tx_share_its_transaction, an_error_of_the_tx_is_kept);

const COUNT: &str = "SELECT COUNT(*) FROM bookings";

async fn helper(tx: &Tx<Db>) -> sqlx::Result<()> {
    query("INSERT INTO bookings VALUES ('a')").execute(tx).await.map(drop)
}

async fn queries_on_the_tx_share_its_transaction() {
    let ledger = Ledger::new(2).await;
    let app = ledger.app(|run| async move {
        tokio::try_join!(helper(&run.tx), helper(&run.tx)).unwrap();
        run.tx.prepare(SqlStr::from_static(COUNT)).await.unwrap();
        let rows: Vec<_> =
            query("SELECT * FROM bookings").fetch(&run.tx).try_collect().await.unwrap();
        let count: i64 = query_scalar(COUNT).fetch_one(&run.tx).await.unwrap();
        assert_eq!((rows.len(), count), (2, 2));
        if run.number == 0 { StatusCode::BAD_REQUEST } else { StatusCode::OK }
    });
    for (status, bookings) in [(400, 0), (200, 2), (200, 2)] {
        assert_eq!(submit(&app, "a").await.status, status);
        assert_eq!(ledger.bookings().await, bookings);
    }
}

async fn an_error_of_the_tx_is_kept() {
    let (ledger, kept) = (Ledger::new(1).await, Arc::new(Mutex::new(None)));
    let keeper = Arc::clone(&kept);
    let app = ledger.app(move |run| {
        let keeper = Arc::clone(&keeper);
        async move { keeper.lock().await.insert(run).book().await }
    });
    submit(&app, "a").await.assert_booked("a");

    let run = kept.lock().await.take().unwrap();
    let Err(sqlx::Error::Io(error)) = helper(&run.tx).await else { panic!("another result") };
    assert!(matches!(error.downcast(), Ok(TxError::Ended)));
}
