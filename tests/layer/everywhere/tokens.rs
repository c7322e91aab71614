//! One-time form tokens.

use axum::Router;
use tower_once::{Identity, OnceLayer};

use crate::kit::{Handler, Stores, Submit, count, form, order};

fn shop(stores: &Stores, instance: usize, handler: &Handler) -> (OnceLayer, Router) {
    let layer = stores.once(instance).identity(Identity::Token).build().unwrap();
    (layer.clone(), handler.router().layer(layer))
}

pub async fn a_hundred_submits_of_one_token_run_once(stores: Stores) {
    let handler = Handler::default();
    let [(layer, first), (_, second)] = [0, 1].map(|instance| shop(&stores, instance, &handler));
    let token = layer.issue_token(&order().head()).await.unwrap();
    let copies = form(&token, "tea").doing("hold").copies(100, &[first, second]);
    handler.has_started(1).await;
    handler.release();

    let replies = copies.join_all().await;
    assert_eq!((count(&replies, "201 run 1"), count(&replies, "201 run 1 again")), (1, 99));
    assert_eq!(handler.runs(), 1);
}

pub async fn a_corrected_form_goes_through_and_an_edited_one_does_not(stores: Stores) {
    let handler = Handler::default();
    let (layer, app) = shop(&stores, 0, &handler);
    let token = layer.issue_token(&order().head()).await.unwrap();
    assert_eq!(form(&token, "").doing("422").send(&app).await, "422 run 1");
    assert_eq!(form(&token, "t").doing("200 failed").send(&app).await, "200 run 2");
    assert_eq!(form(&token, "tea").send(&app).await, "201 run 3");
    assert_eq!(form(&token, "tea").send(&app).await, "201 run 3 again");
    assert_eq!(form(&token, "coffee").send(&app).await, "422 key-reused");
    assert_eq!(form(&token, "tea").to("POST", "/refunds").send(&app).await, "422 key-reused");
    assert_eq!(handler.runs(), 3);
}

pub async fn a_token_serves_only_its_owner(stores: Stores) {
    let handler = Handler::default();
    let (layer, app) = shop(&stores, 0, &handler);
    let token = layer.issue_token(&order().head()).await.unwrap();
    let other_tab = layer.issue_token(&order().head()).await.unwrap();
    let refused: [Submit; 4] =
        [order(), order().key("invented"), order().key(""), form(&token, "tea").user("bob")];
    for submit in refused {
        assert_eq!(submit.send(&app).await, "400 token-invalid");
    }
    assert_eq!(handler.runs(), 0);
    assert_eq!(form(&other_tab, "tea").send(&app).await, "201 run 1");
    assert_eq!(form(&token, "tea").send(&app).await, "201 run 2");
}
