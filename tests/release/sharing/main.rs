//! A released instance and a new one on one store, as during a deploy. `scripts/release` runs it.
//!
//! Each state of a record is a row in `common/cases.rs`, which every scenario goes through.

#[allow(dead_code, reason = "the main package's test uses the rest")]
#[path = "../common/mod.rs"]
mod common;
mod record;
mod scenarios;

#[path = "../common"]
mod released {
    use tower_once_released as once;
    pub mod app;
}

#[path = "../common"]
mod today {
    use tower_once as once;
    pub mod app;
}

use released::app::VERSION as OLD;
use today::app::VERSION as NEW;

/// Makes a test of each scenario, on a server of its own.
macro_rules! on {
    ($store:ident: $kind:ident $(, $more:ident)*) => {
        mod $store {
            on!(@ $kind,
                a_new_instance_takes_up_what_an_old_one_left,
                an_old_instance_takes_up_or_refuses_what_a_new_one_left,
                an_old_instance_that_reruns_doubts_runs_nothing_else,
                an_old_instance_without_the_key_runs_nothing,
                both_race_and_each_submit_runs_once
                $(, $more)*
            );
        }
    };
    (@ $kind:ident, $($scenario:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread")]
        async fn $scenario() {
            use crate::common::place::{Kind, Place};
            crate::scenarios::$scenario(&Place::start(Kind::$kind).await).await;
        }
    )*};
}

on!(redis: Redis);
on!(mariadb: MariaDb, neither_takes_over_the_others_open_transaction);
on!(postgres: Postgres, neither_takes_over_the_others_open_transaction);
on!(sqlite: Sqlite);
