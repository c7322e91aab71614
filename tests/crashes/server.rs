//! What MariaDB and PostgreSQL share: a commit that is cut off on the network.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{join_all, ready};
use sqlx::Pool;
use sqlx::pool::PoolOptions;

use super::transactions::Bench;
use crate::submit::{NAMES, PATIENCE};
use crate::tap::Tap;

pub async fn run(url: &str) {
    let bench = Bench::new(PoolOptions::new().acquire_timeout(PATIENCE).connect_lazy(url).unwrap());
    let bench = bench.await;
    bench.run().await;
    for (lands, dies) in [(true, false), (true, true), (false, false), (false, true)] {
        join_all(NAMES.map(|step| cut_off(&bench, url, step, lands, dies))).await;
    }
}

async fn cut_off(bench: &Bench, url: &str, step: &'static str, lands: bool, dies: bool) {
    let tap = Arc::new(Tap::before(url).await);
    let pool = Pool::connect_lazy(&tap.url).unwrap();
    let snare = move || {
        let commit = tap.catch("COMMIT");
        let cut = async move {
            let commit = commit.await;
            if lands {
                commit.lose_the_reply().await;
            }
        };
        ready(cut.boxed()).boxed()
    };
    let unheard = bench.lose_a_commits_reply((pool, PATIENCE), step, dies, snare).await;
    assert_eq!(unheard.first.is_none(), dies);
    assert_eq!(unheard.runs, if lands { 1 } else { 2 }, "{step}, dies: {dies}, {unheard:?}");
}
