//! A layer that serves several runtimes, as a static shared by tests does.

use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;
use tower_once::OnDoubt;

use crate::kit::{Handler, SECOND, keyed, once, order};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[test]
fn a_slow_run_is_renewed_and_stopped_whatever_became_of_the_first_runtime() {
    for is_dropped in [false, true] {
        let handler = Handler::default();
        let app = handler.behind(once().on_doubt(OnDoubt::Rerun).max_run(100 * SECOND));
        let first = runtime();
        assert_eq!(first.block_on(order().key("first").send(&app)), "201 run 1");
        let _idle = (!is_dropped).then_some(first);

        runtime().block_on(async {
            let slow = keyed().doing("hang").spawn(&app);
            for _ in 0..9 {
                sleep(10 * SECOND).await;
                assert_eq!(keyed().send(&app).await, "409 in-flight");
            }
            sleep(11 * SECOND).await;
            assert!(slow.is_finished(), "`max_run` did not end the run");
            assert_eq!(slow.await.unwrap(), "500 in-doubt");
        });
        assert_eq!(handler.runs(), 2);
    }
}
