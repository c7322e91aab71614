//! What browsers send of their own accord.

use tower_once::{Identity, Payload};

use crate::kit::{Handler, SECOND, Stores, form, keyed, once, order};

#[tokio::test]
async fn a_forms_token_wins_over_a_key_that_the_browser_added() {
    for payload in [Payload::Canonical, Payload::Ignore] {
        let layer = once().identity(Identity::Token).payload(payload).build().unwrap();
        let app = Handler::default().router().layer(layer.clone());
        let issue = async || layer.issue_token(&order().head()).await.unwrap();
        let (token, spare) = (issue().await, issue().await);
        let submit = form(&token, "tea");
        assert_eq!(submit.clone().key("\"1234567890\"").send(&app).await, "201 run 1");
        for key in ["\"987\"", "\"unclosed", spare.as_str()] {
            assert_eq!(submit.clone().key(key).send(&app).await, "201 run 1 again");
        }

        let bare = order().body("application/x-www-form-urlencoded", "sku=tea");
        assert_eq!(bare.clone().key("\"987\"").send(&app).await, "400 token-invalid");
        assert_eq!(bare.key(spare.as_str()).send(&app).await, "201 run 2");
    }
}

#[tokio::test]
async fn a_websockets_connect_passes_both_layers() {
    let (handler, stores) = (Handler::default(), Stores::memory());
    let locked = handler.router().layer(stores.lock(0).cooldown(60 * SECOND).build().unwrap());
    let app = locked.layer(stores.once(0).identity(Identity::Key).build().unwrap());
    let connect = keyed().to("CONNECT", "/socket");
    for connect in [&connect, &connect, &connect.clone().without("idempotency-key")] {
        assert_eq!(connect.send(&app).await.status, 201);
    }
    assert_eq!(handler.runs(), 3);
}
