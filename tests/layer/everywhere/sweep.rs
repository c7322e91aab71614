//! Doubts that are found in the store itself.

use futures_util::TryStreamExt;
use testbed::eventually;
use tower_once::{Doubt, Resolution};

use crate::kit::{Handler, SECOND, Stores, order};

pub async fn another_instance_lists_the_doubts_and_sweeps_them(stores: Stores) {
    let reconcile = async |doubt: Doubt| match doubt.key() {
        Some(key) if key.starts_with("paid") => {
            Ok(Resolution::Done(http::Response::new("found".into())))
        }
        _ => Ok(Resolution::NoEffect),
    };
    let [first, second] = [0, 1]
        .map(|instance| stores.once(instance).grace(SECOND / 10).reconcile("orders", reconcile));
    let (handler, second) = (Handler::default(), second.build().unwrap());
    let app = handler.behind(first);
    let mut keys: Vec<_> =
        (0..6).flat_map(|n| [format!("paid {n}"), format!("unpaid {n}")]).collect();
    for key in &keys {
        order().key(key).doing("500").send(&app).await;
    }
    order().key("done").send(&app).await;

    let listed = second.doubts().map_ok(|doubt| doubt.key().unwrap().to_owned());
    let listed: std::collections::BTreeSet<_> = listed.try_collect().await.unwrap();
    keys.sort();
    assert_eq!(Vec::from_iter(listed), keys);
    eventually("no doubt is left", || async {
        (second.sweep().await.unwrap().found == 0).then_some(())
    })
    .await;
    for key in &keys {
        assert_eq!(order().key(key).send(&app).await == "200 found again", key.starts_with("paid"));
    }
    assert_eq!(handler.runs(), 12 + 1 + 6);
}
