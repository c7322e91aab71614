//! The recipes of `docs/protocols.md` on a transactional route.

use super::ledger::{Ledger, once, routes};
use crate::client::{Reply, submit};
use crate::recipes::guard::{Judge, guard};
use crate::recipes::{connect, graphql, json_rpc};

scenarios!(an_error_in_a_200_commits_nothing);

const JSON: &str = "application/json";
const STREAM: &str = "application/connect+json";

/// A reply, and what becomes of its retry.
const REPLIES: &[(Judge, &str, &str, &str)] = &[
    (graphql::judge, JSON, r#"{"data":{"pay":1}}"#, "replayed"),
    (graphql::judge, JSON, r#"{"errors":[{}]}"#, "runs"),
    (graphql::judge, JSON, r#"{"data":{"pay":1},"errors":[{}]}"#, "in-doubt"),
    (json_rpc::judge, JSON, r#"{"id":1,"result":1}"#, "replayed"),
    (json_rpc::judge, JSON, r#"{"id":1,"error":{"code":-32602}}"#, "runs"),
    (json_rpc::judge, JSON, r#"{"id":1,"error":{"code":-32603}}"#, "in-doubt"),
    (connect::judge, STREAM, "\x02\0\0\0\x02{}", "replayed"),
    (connect::judge, STREAM, "\x02\0\0\0\x0c{\"error\":{}}", "in-doubt"),
];

async fn an_error_in_a_200_commits_nothing() {
    let ledger = Ledger::new(1).await;
    let layer = once(&ledger.store).build().unwrap();
    for (number, &(judge, media_type, reply, expected)) in REPLIES.iter().enumerate() {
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
