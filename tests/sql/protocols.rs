//! GraphQL, JSON-RPC, Connect and `result_of` on a transactional route.

use http::{Method, Request};
use testbed::eventually;
use tokio::time::sleep;
use tower_once::OnceLayer;
use tower_once::Protocol::{self, Connect, GraphQl, JsonRpc};

use super::crashes::kill_when_ready;
use super::ledger::{Gate, Ledger, PAST_THE_LEASE, once, routes};
use crate::client::{Reply, submit};
use crate::recipes::guard::{Judge, guard};
use crate::recipes::{connect, graphql, json_rpc};

scenarios!(
    an_error_in_a_200_commits_nothing,
    a_grpc_web_reply_that_cannot_be_read_is_rolled_back_and_withheld,
    nor_does_it_when_the_programs_middleware_judges_it,
    a_result_follows_the_transaction,
    a_run_that_was_killed_has_no_result,
);

const JSON: &str = "application/json";
const STREAM: &str = "application/connect+json";

/// A reply, and whether it is committed, rolled back, or rolled back and kept from the client.
const REPLIES: &[(Protocol, &str, &str, &str)] = &[
    (GraphQl, JSON, r#"{"data":{"pay":1}}"#, "committed"),
    (GraphQl, JSON, r#"{"errors":[{}]}"#, "rolled back"),
    (GraphQl, JSON, r#"{"data":{"pay":null},"errors":[{"path":["pay"]}]}"#, "rolled back"),
    (GraphQl, JSON, r#"{"data":{"pay":1,"ship":null},"errors":[{}]}"#, "withheld"),
    (GraphQl, JSON, r#"[{"data":{"pay":1}},{"errors":[{}]}]"#, "withheld"),
    (GraphQl, JSON, r#"{"data":{"pay":1}"#, "withheld"),
    (JsonRpc, JSON, r#"{"id":1,"result":1}"#, "committed"),
    (JsonRpc, JSON, r#"{"id":1,"error":{"code":-32602}}"#, "rolled back"),
    (JsonRpc, JSON, r#"{"id":1,"error":{"code":-32603}}"#, "rolled back"),
    (JsonRpc, JSON, r#"[{"id":1,"result":1},{"id":2,"error":{"code":1}}]"#, "withheld"),
    (Connect, STREAM, "\x02\0\0\0\x02{}", "committed"),
    (Connect, STREAM, "\x02\0\0\0\x0c{\"error\":{}}", "rolled back"),
];

async fn an_error_in_a_200_commits_nothing() {
    let ledger = Ledger::new(1).await;
    for (number, &(protocol, media_type, reply, expected)) in REPLIES.iter().enumerate() {
        let api = routes(move |run| async move {
            run.book().await;
            ([("content-type", media_type)], reply)
        });
        let app = api.layer(once(&ledger.store).protocol(protocol).build().unwrap());
        let (before, is_committed) = (ledger.bookings().await, expected == "committed");
        for is_retry in [false, true] {
            let got = submit(&app, &number.to_string()).await;
            match expected {
                "withheld" => got.assert_refused("commit-refused"),
                _ => assert_eq!((&*got.body, got.is_replay), (reply, is_retry && is_committed)),
            }
        }
        assert_eq!(ledger.bookings().await - before, i64::from(is_committed), "{reply}");
    }
}

async fn a_grpc_web_reply_that_cannot_be_read_is_rolled_back_and_withheld() {
    const COMPRESSED_TRAILERS: &[u8] = b"\0\0\0\0\x01a\x81\0\0\0\x02ok";
    let ledger = Ledger::new(1).await;
    let api = routes(move |run| async move {
        run.book().await;
        ([("content-type", "application/grpc-web+proto")], COMPRESSED_TRAILERS)
    });
    let app = api.layer(once(&ledger.store).build().unwrap());
    submit(&app, "a").await.assert_refused("commit-refused");
    assert_eq!(ledger.bookings().await, 0);
}

/// A reply, and what becomes of its retry.
const JUDGED: &[(Judge, &str, &str, &str)] = &[
    (graphql::judge, JSON, r#"{"data":{"pay":1}}"#, "replayed"),
    (graphql::judge, JSON, r#"{"errors":[{}]}"#, "runs"),
    (graphql::judge, JSON, r#"{"data":{"pay":1},"errors":[{}]}"#, "in-doubt"),
    (json_rpc::judge, JSON, r#"{"id":1,"result":1}"#, "replayed"),
    (json_rpc::judge, JSON, r#"{"id":1,"error":{"code":-32602}}"#, "runs"),
    (json_rpc::judge, JSON, r#"{"id":1,"error":{"code":-32603}}"#, "in-doubt"),
    (connect::judge, STREAM, "\x02\0\0\0\x02{}", "replayed"),
    (connect::judge, STREAM, "\x02\0\0\0\x0c{\"error\":{}}", "in-doubt"),
];

async fn nor_does_it_when_the_programs_middleware_judges_it() {
    let ledger = Ledger::new(1).await;
    let layer = once(&ledger.store).build().unwrap();
    for (number, &(judge, media_type, reply, expected)) in JUDGED.iter().enumerate() {
        let api = routes(move |run| async move {
            run.book().await;
            ([("content-type", media_type)], reply)
        });
        let (app, key) = (guard(api, &layer, judge).unwrap(), number.to_string());
        let before = ledger.bookings().await;
        assert_eq!(submit(&app, &key).await.body, reply);
        let retry = match submit(&app, &key).await {
            Reply { is_replay: true, .. } => "replayed".into(),
            retry => retry.code().unwrap_or("runs".into()),
        };
        let booked = ledger.bookings().await - before;
        assert_eq!((&*retry, booked), (expected, (expected == "replayed").into()), "{reply}");
    }
}

/// The status of the result for the key "a".
async fn result(once: &OnceLayer) -> u16 {
    let request = Request::get("/").header("x-user", "user").header("idempotency-key", "a");
    let (head, ()) = request.body(()).unwrap().into_parts();
    once.result_of(&head, &Method::POST, "/").await.status().as_u16()
}

async fn a_result_follows_the_transaction() {
    let (ledger, gate) = (Ledger::new(3).await, Gate::new());
    let (layer, held) = (once(&ledger.store).build().unwrap(), gate.clone());
    let api = routes(move |run| {
        let gate = held.clone();
        async move {
            let response = run.book().await;
            gate.pass().await;
            response
        }
    });
    let first = tokio::spawn(submit(&api.layer(layer.clone()), "a"));
    gate.wait_for_arrival().await;
    sleep(PAST_THE_LEASE).await;
    assert_eq!(result(&layer).await, 409);
    gate.open();
    first.await.unwrap().assert_booked("a");
    assert_eq!(result(&layer).await, 200);
}

async fn a_run_that_was_killed_has_no_result() {
    let ledger = Ledger::new(1).await;
    kill_when_ready(&ledger.database.url, "before");
    let layer = once(&ledger.store).build().unwrap();
    let has_lapsed = async || Some(result(&layer).await).filter(|status| *status != 409);
    assert_eq!(eventually("the lease lapses", has_lapsed).await, 404);
    assert_eq!(ledger.bookings().await, 0);
}
