//! The stores that run the scenarios of [`everywhere`].

use crate::everywhere;
use crate::kit::Stores;

#[tokio::test(flavor = "multi_thread")]
async fn memory() {
    everywhere::run(Stores::memory()).await;
}
