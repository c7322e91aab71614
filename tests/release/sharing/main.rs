//! A released instance and a new one on one store, as during a deploy. `scripts/release` runs it.
//!
//! A state that both versions know is a row in `common/cases.rs`. For one that only today's crate
//! can make, write a scenario that builds its own layer on a `Place`, and list it below.

#[allow(dead_code, reason = "the main package's test uses the rest")]
#[path = "../common/mod.rs"]
mod common;
mod record;
mod recovery;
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
                an_old_instance_takes_up_what_a_new_one_left,
                an_old_instance_never_finds_a_submit_with_steps_free,
                an_old_doubt_is_listed_but_only_a_new_one_is_reconciled,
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
