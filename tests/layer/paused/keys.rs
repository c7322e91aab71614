//! Keys as clients and proxies really send them.

use tokio::time::sleep;
use tower_once::Identity;

use crate::kit::{Handler, SECOND, Stores, keyed, once, order};

#[tokio::test(start_paused = true)]
async fn x_idempotency_key_is_the_key_when_the_standard_header_is_absent() {
    for identity in [Identity::KeyOrContent, Identity::Key] {
        for method in ["POST", "PUT", "DELETE"] {
            let handler = Handler::default();
            let app = handler.behind(once().identity(identity));
            let with = |key: &str| order().to(method, "/orders").header("x-idempotency-key", key);
            assert_eq!(with("k").send(&app).await, "201 run 1");
            sleep(11 * SECOND).await;
            for same in [with("k"), with("\"k\""), with("k, k"), with("other").key("k")] {
                assert_eq!(same.send(&app).await, "201 run 1 again");
            }
            assert_eq!(with("k").json("{}").send(&app).await, "422 key-reused");
            assert_eq!(with("").send(&app).await, "400 key-invalid");
            assert_eq!(with("k").key("other").send(&app).await, "201 run 2");
            assert_eq!(handler.attempt(1).key(), Some("k"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn x_idempotency_key_is_ignored_with_key_header_or_key_if_present() {
    for builder in [
        once().key_header("idempotency-key"),
        once().key_header("x-request-id"),
        once().identity(Identity::KeyIfPresent),
    ] {
        let app = Handler::default().behind(builder);
        for expected in ["201 run 1", "201 run 2"] {
            assert_eq!(order().header("x-idempotency-key", "k").send(&app).await, expected);
            sleep(11 * SECOND).await;
        }
    }
}

#[tokio::test]
async fn under_a_lock_alone_either_header_gives_one_downstream_id() {
    let handler = Handler::default();
    let app = handler.router().layer(Stores::memory().lock(0).build().unwrap());
    keyed().send(&app).await;
    order().header("x-idempotency-key", "k").send(&app).await;
    assert_eq!(handler.attempt(1).downstream_id(), handler.attempt(2).downstream_id());
}

#[tokio::test]
async fn equal_lines_that_a_proxy_has_joined_are_one_key() {
    let (longest, commas) = ("x".repeat(255), format!("{}y", "x,".repeat(127)));
    let escaped = format!("\"{}\"", r"\\".repeat(255));
    let lines = ["k", "a,b", "a, b", "a,", ",a", r#""a,a""#, r#""a\", \"b""#, r#""k";p=1"#];
    for line in lines.into_iter().chain([&*longest, &commas, &escaped]) {
        let handler = Handler::default();
        let app = handler.behind(once());
        assert_eq!(order().key(line).send(&app).await, "201 run 1", "{line}");
        for (copies, comma) in [(2, ", "), (2, ","), (3, " ,\t")] {
            let joined = order().key(vec![line; copies].join(comma));
            assert_eq!(joined.send(&app).await, "201 run 1 again", "{:?}", joined.0.headers());
            assert_eq!(joined.also("idempotency-key", line).send(&app).await, "201 run 1 again");
        }
        assert_eq!(handler.runs(), 1);
    }
}

#[tokio::test]
async fn a_key_that_holds_commas_keeps_them() {
    let handler = Handler::default();
    let app = handler.behind(once());
    let keys = ["a", "a,b", "a, b", "a,ab", "a,a,b", "a,", r#""a,a""#];
    for (run, key) in (1..).zip(keys) {
        assert_eq!(order().key(key).send(&app).await, &*format!("201 run {run}"));
        assert_eq!(handler.attempt(run).key(), Some(key.trim_matches('"')));
    }
    assert_eq!(order().key(r#""a", "b""#).send(&app).await, "400 key-invalid");
}
