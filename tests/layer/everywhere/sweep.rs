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

    // Other tests leave values that nobody can read, which have no key and are listed everywhere.
    let listed = async || {
        let keys = second.doubts().try_filter_map(async |doubt| Ok(doubt.key().map(str::to_owned)));
        Vec::from_iter(keys.try_collect::<std::collections::BTreeSet<_>>().await.unwrap())
    };
    keys.sort();
    assert_eq!(listed().await, keys);
    let sweep = || async {
        second.sweep().await.unwrap();
        listed().await.is_empty().then_some(())
    };
    eventually("no doubt is left", sweep).await;
    for key in &keys {
        assert_eq!(order().key(key).send(&app).await == "200 found again", key.starts_with("paid"));
    }
    assert_eq!(handler.runs(), 12 + 1 + 6);
}
