//! Settings that cannot work fail in `build`, by name.

use std::time::Duration;

use tower_once::store::MemoryStore;
use tower_once::{Identity, LockLayer, OnceLayer, Payload, Scope};

use crate::kit::{Handler, keyed, once, users};

const ZERO: Duration = Duration::ZERO;
const MAX: Duration = Duration::MAX;

#[test]
fn bad_settings_of_the_layer_are_named() {
    let scoped = |scope| OnceLayer::builder(MemoryStore::new(), users().or(scope));
    let mut cases = vec![
        ("wait", once().wait(MAX)),
        ("namespace", once().namespace("")),
        ("max_detached", once().max_detached(0)),
        ("key_header", once().key_header("bad name")),
        ("scope", scoped(Scope::header("bad name"))),
        ("scope", scoped(Scope::cookie("a=b"))),
        ("payload", once().identity(Identity::Content).payload(Payload::Ignore)),
    ];
    for bad in [ZERO, Duration::from_nanos(1), MAX] {
        cases.extend([
            ("lease", once().lease(bad)),
            ("retention", once().retention(bad)),
            ("window", once().window(bad)),
            ("max_run", once().max_run(bad)),
            ("store_timeout", once().store_timeout(bad)),
            ("token_lifetime", once().token_lifetime(bad)),
        ]);
    }
    for (setting, builder) in cases {
        let error = builder.build().unwrap_err();
        assert_eq!(error.setting(), setting);
        assert!(error.to_string().contains(setting));
    }
}

#[test]
fn bad_settings_of_the_lock_are_named() {
    let lock = || LockLayer::builder(MemoryStore::new(), users());
    for (setting, builder) in [
        ("lease", lock().lease(ZERO)),
        ("cooldown", lock().cooldown(MAX)),
        ("wait", lock().wait(MAX)),
        ("name", lock().name("")),
    ] {
        assert_eq!(builder.build().unwrap_err().setting(), setting);
    }
}

#[tokio::test]
async fn the_largest_settings_work() {
    let year = Duration::from_hours(365 * 24);
    let layer = once().lease(year).max_run(year).store_timeout(year).wait(year).retain_forever();
    let app =
        Handler::default().behind(layer.max_request_body(usize::MAX).max_response_body(usize::MAX));
    assert_eq!(keyed().send(&app).await, "201 run 1");
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}
