//! `Protocol::GraphQl` in front of async-graphql, which sends `"data": null` for every kind of error.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use async_graphql::{
    BatchRequest, BatchResponse, Context, EmptySubscription, Object, Response, Schema, ServerError,
};
use axum::body::Body;
use axum::http::{HeaderMap, Request};
use axum::{Json, Router, routing::post};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_once::store::MemoryStore;
use tower_once::{OnceLayer, Protocol, Scope};

type Payments = Arc<AtomicUsize>;

struct Query;

#[Object]
impl Query {
    async fn payments(&self, context: &Context<'_>) -> usize {
        context.data_unchecked::<Payments>().load(SeqCst)
    }
}

struct Receipt;

#[Object]
impl Receipt {
    async fn text(&self, #[graphql(default)] width: i8) -> String {
        format!("paid, in {width} columns")
    }
}

struct Mutation;

#[Object]
impl Mutation {
    /// Pays, and then fails if it is given an error.
    async fn pay(
        &self,
        context: &Context<'_>,
        amount: i8,
        error: Option<String>,
    ) -> async_graphql::Result<Receipt> {
        assert!(amount > 0);
        context.data_unchecked::<Payments>().fetch_add(1, SeqCst);
        error.map_or(Ok(Receipt), |message| Err(message.into()))
    }
}

struct Api {
    app: Router,
    payments: Payments,
}

impl Api {
    fn new() -> Self {
        let payments = Payments::default();
        let schema = Schema::build(Query, Mutation, EmptySubscription).limit_complexity(5);
        let schema = schema.data(Arc::clone(&payments)).finish();
        let handler = async move |headers: HeaderMap, Json(request): Json<BatchRequest>| {
            let response = schema.execute_batch(request).await;
            // As an extension does that gives up on a slow request.
            let timeout = Response::from_errors(vec![ServerError::new("Timed out.", None)]);
            Json(if headers.contains_key("x-late") {
                BatchResponse::Single(timeout)
            } else {
                response
            })
        };
        let once = OnceLayer::builder(MemoryStore::new(), Scope::shared());
        let once = once.protocol(Protocol::GraphQl).build().unwrap();
        Self { app: Router::new().route("/", post(handler).route_layer(once)), payments }
    }

    async fn send(&self, headers: &[(&str, &str)], body: &Value) -> Value {
        let request = Request::post("/").header("content-type", "application/json");
        let request =
            headers.iter().fold(request, |request, (name, it)| request.header(*name, *it));
        let response =
            self.app.clone().oneshot(request.body(Body::from(body.to_string())).unwrap());
        let body = response.await.unwrap().into_body().collect().await.unwrap();
        serde_json::from_slice(&body.to_bytes()).unwrap()
    }

    fn payments(&self) -> usize {
        self.payments.load(SeqCst)
    }
}

const KEY: (&str, &str) = ("idempotency-key", "k");
const PAY: &str = "mutation { pay(amount: 1) { text } }";

fn query(text: &str) -> Value {
    json!({ "query": text })
}

#[tokio::test]
async fn a_mutation_runs_once_and_a_query_every_time() {
    let (api, read) = (Api::new(), query("{ payments }"));
    assert_eq!(api.send(&[], &read).await, json!({ "data": { "payments": 0 } }));
    let first = api.send(&[KEY], &query(PAY)).await;
    assert_eq!(first, json!({ "data": { "pay": { "text": "paid, in 0 columns" } } }));
    assert_eq!(api.send(&[KEY], &query(PAY)).await, first);
    assert_eq!(api.send(&[], &read).await, json!({ "data": { "payments": 1 } }));
}

#[tokio::test]
async fn after_a_validation_error_the_corrected_mutation_runs() {
    let by_variable = "mutation($a: Int!) { pay(amount: $a) { text } }";
    let with_more = [
        json!({ "query": PAY, "operationName": "Other" }),
        json!({ "query": by_variable, "variables": { "a": "one" } }),
    ];
    let queries = [
        "",
        "mutation { pay(",
        "mutation { refund }",
        "mutation { pay { text } }",
        "mutation { pay(amount: 1) }",
        "mutation { pay(amount: \"one\") { text } }",
        "mutation { pay(amount: 1, tip: 1) { text } }",
        "mutation { pay(amount: 1, amount: 1) { text } }",
        "mutation { pay(amount: $a) { text } }",
        "mutation { pay(amount: 1) { ...Missing } }",
        "mutation { pay(amount: 1) { ... on Query { payments } } }",
        "mutation { pay(amount: 1) @missing { text } }",
        "mutation { pay(amount: 1) @skip { text } }",
        "mutation { pay(amount: 1) @skip(if: true) @skip(if: true) { text } }",
        "mutation { pay(amount: 1) { text } pay(amount: 2) { text } }",
        "mutation { pay(amount: 1) { a: text b: text c: text d: text e: text } }",
        "mutation($a: Missing) { pay(amount: 1) { text } }",
        "mutation($a: Int! = \"one\") { pay(amount: $a) { text } }",
        "mutation A { __typename } mutation B { __typename }",
        "mutation A { __typename } mutation A { __typename }",
        "mutation { __typename } mutation { __typename }",
        "mutation { __typename } fragment Unused on Receipt { text }",
        "fragment Alone on Receipt { text }",
        "subscription { payments }",
    ];
    for request in queries.map(query).into_iter().chain(with_more) {
        let api = Api::new();
        let refused = api.send(&[KEY], &request).await;
        assert_eq!(refused.get("data"), Some(&Value::Null), "{request}");
        assert_eq!(api.send(&[KEY], &request).await, refused, "{refused}");
        assert_eq!(api.payments(), 0);
        api.send(&[KEY], &query(PAY)).await;
        assert_eq!(api.payments(), 1, "{refused}");
    }
}

#[tokio::test]
async fn an_error_after_a_payment_is_in_doubt() {
    let failing =
        |error: &str| format!("mutation {{ pay(amount: 1, error: {error:?}) {{ text }} }}");
    for (headers, request) in [
        (&[KEY][..], query(&failing("the bank did not answer"))),
        // A resolver can pass on another server's validation error.
        (&[KEY], query(&failing("Unknown field \"iban\" on type \"Account\"."))),
        // These numbers pass validation, and fail when their field runs.
        (&[KEY], query("mutation { pay(amount: 1) { text(width: 999) } }")),
        (&[KEY], query("mutation { a: pay(amount: 1) { text } b: pay(amount: 999) { text } }")),
        (&[KEY], json!([query(PAY), query("mutation { refund }")])),
        (&[KEY, ("x-late", "yes")], query(PAY)),
    ] {
        let api = Api::new();
        let first = api.send(headers, &request).await;
        assert!(first.to_string().contains("\"errors\""), "{first}");
        assert_eq!(api.send(headers, &request).await["code"], "in-doubt", "{first}");
        assert_eq!(api.payments(), 1, "{first}");
    }
}
