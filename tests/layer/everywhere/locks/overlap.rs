//! A handler that shows whether a lock lets two runs in at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;

use crate::kit::Handler;

/// Answers `beside N`, for the runs of this router and its clones that it found inside.
pub fn counting_overlaps(runs: &Handler) -> Router {
    let (inside, runs) = (Arc::new(AtomicUsize::new(0)), runs.clone());
    Router::new().fallback(move || async move {
        runs.count(None);
        let others = inside.fetch_add(1, SeqCst);
        tokio::time::sleep(Duration::from_millis(1)).await;
        inside.fetch_sub(1, SeqCst);
        format!("beside {others}")
    })
}
