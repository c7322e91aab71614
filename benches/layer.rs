//! One request at a time, in process: bare, and through each mechanism on both stores.

#[path = "common/workload.rs"]
mod workload;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::Request;
use criterion::{Criterion, criterion_group, criterion_main};
use tokio::runtime::{Builder, Runtime};
use tower_once::store::{MemoryStore, RedisStore, Store};
use tower_once::{Identity, LockLayer, OnceLayer, Scope};
use workload::{fresh, keyed, request, runs, send, shop};

struct Bench<'a> {
    criterion: &'a mut Criterion,
    runtime: &'a Runtime,
}

impl Bench<'_> {
    /// Checks that each request runs the handler `runs_each` times.
    fn measure(
        &mut self,
        name: &str,
        app: Router,
        runs_each: u64,
        next: impl AsyncFn() -> Request,
    ) {
        let mut app = app.with_state(());
        self.runtime.block_on(async { send(&mut app, next().await).await });
        self.criterion.bench_function(name, |bencher| {
            bencher.iter_custom(|count| {
                self.runtime.block_on(async {
                    let (runs_before, start) = (runs(), Instant::now());
                    for _ in 0..count {
                        send(&mut app, next().await).await;
                    }
                    let elapsed = start.elapsed();
                    assert_eq!(runs() - runs_before, count * runs_each);
                    elapsed
                })
            });
        });
    }

    fn mechanisms(&mut self, name: &str, store: &Arc<dyn Store>) {
        let users = || Scope::header("x-user");
        let once = OnceLayer::builder(Arc::clone(store), users()).build().unwrap();
        let app = shop().layer(once.clone());
        let replayed = fresh();
        self.measure(&format!("{name}/first"), app.clone(), 1, async || keyed(fresh()));
        self.measure(&format!("{name}/replay"), app.clone(), 0, async || keyed(replayed));
        self.measure(&format!("{name}/untouched"), app, 1, async || request(None));

        let forms = once.to_builder().identity(Identity::Token).build().unwrap();
        let head = request(None).into_parts().0;
        self.measure(
            &format!("{name}/issue and spend a token"),
            shop().layer(forms),
            1,
            async || {
                let token = once.issue_token(&head).await.unwrap();
                request(Some(token.as_str().try_into().unwrap()))
            },
        );

        let lock = LockLayer::builder(Arc::clone(store), users()).build().unwrap();
        self.measure(&format!("{name}/lock"), shop().layer(lock), 1, async || request(None));
    }
}

fn layer(criterion: &mut Criterion) {
    let runtime = &Builder::new_current_thread().enable_all().build().unwrap();
    let mut bench = Bench { criterion, runtime };
    bench.measure("bare", shop(), 1, async || keyed(fresh()));
    bench.mechanisms("memory", &(Arc::new(MemoryStore::with_max_bytes(8 << 30)) as _));

    let redis = runtime.block_on(testbed::Redis::start());
    let store = runtime.block_on(RedisStore::connect(redis.url())).unwrap();
    bench.mechanisms("redis", &(Arc::new(store) as _));
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(std::time::Duration::from_millis(500))
        .measurement_time(std::time::Duration::from_secs(2));
    targets = layer
}
criterion_main!(benches);
