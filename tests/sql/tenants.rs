//! Handlers on PostgreSQL that change their role or search path to a tenant's.

use http::StatusCode;
use sqlx::{AssertSqlSafe, Executor};

use super::ledger::Ledger;
use crate::client::{retry, submit};

scenarios!(
    a_handler_can_become_its_tenant_up_to_the_commit,
    a_record_that_cannot_be_completed_commits_nothing
);

/// The trigger runs at the commit, and books who and where it was.
const TENANT: &str = "
    CREATE ROLE tenant; CREATE SCHEMA t1 AUTHORIZATION tenant;
    CREATE TABLE t1.bookings (request TEXT);
    CREATE TABLE t1.tower_once (LIKE tower_once);
    CREATE FUNCTION t1.audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.bookings VALUES (current_user || ' ' || current_schema); RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON t1.bookings INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION t1.audit();
    GRANT INSERT ON bookings, t1.bookings TO tenant";

async fn a_handler_can_become_its_tenant_up_to_the_commit() {
    let ledger = Ledger::new(1).await;
    ledger.database.run(TENANT).await;
    let cases = [
        ("SET LOCAL ROLE tenant", "tenant public"),
        ("SET LOCAL search_path = t1", "postgres t1"),
        ("SET LOCAL ROLE tenant; SET LOCAL search_path = t1", "tenant t1"),
    ];
    for (settings, key) in cases {
        let app = ledger.app(move |run| async move {
            let sql = format!("{settings}; INSERT INTO t1.bookings VALUES ('{key}')");
            run.tx.lock().await.unwrap().execute(AssertSqlSafe(sql)).await.unwrap();
            if run.number == 0 { Err(StatusCode::BAD_REQUEST) } else { Ok(run.booked()) }
        });
        assert_eq!(submit(&app, key).await.status, 400);
        for is_replay in [false, true] {
            let reply = submit(&app, key).await;
            reply.assert_booked(key);
            assert_eq!(reply.is_replay, is_replay);
        }
        for table in ["t1.bookings", "public.bookings"] {
            assert_eq!(ledger.database.count(&format!("{table} WHERE request = '{key}'")).await, 1);
        }
    }
    assert_eq!(ledger.database.count("t1.tower_once").await, 0);
    ledger.assert_pool_is_clean().await;
}

async fn a_record_that_cannot_be_completed_commits_nothing() {
    let ledger = Ledger::new(1).await;
    let cases = [
        ("RESET ALL", "transaction"),
        ("DELETE FROM tower_once", "transaction"),
        ("SET TRANSACTION READ ONLY", "in the handler"),
    ];
    for (booked, (sql, cause)) in (0..).zip(cases) {
        let app = ledger.app(move |run| async move {
            let response = run.book().await;
            if run.number == 0 {
                run.tx.lock().await.unwrap().execute(sql).await.unwrap();
            }
            response
        });
        let reply = submit(&app, sql).await;
        reply.assert_refused("store-unavailable");
        assert!(reply.cause.contains(cause), "{reply:?}");
        assert_eq!(ledger.bookings().await, booked);
        retry(&app, sql).await.assert_booked(sql);
        assert_eq!(ledger.bookings().await, booked + 1);
    }
    ledger.assert_pool_is_clean().await;
}
