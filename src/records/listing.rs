//! Finding the records that are in doubt.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::doubt::Doubt;
use crate::RecordId;
use crate::engine::{Engine, Found, RecordState, machine};
use crate::format::Unsettled;
use crate::store::{Page, StoreError, StoreErrorKind};

/// A long listing should outlast a failover. These add up to about six seconds.
const PAUSES_MS: [u64; 5] = [50, 250, 1000, 2000, 3000];
const LONGEST_REST: Duration = Duration::from_millis(100);

/// The stream of [`OnceLayer::doubts`](crate::OnceLayer::doubts). It ends at its first error.
#[must_use = "a stream does nothing unless it is polled"]
pub struct Doubts(BoxStream<'static, Result<Doubt, StoreError>>);

impl Doubts {
    /// The doubts of the engine's namespace, and those that do not say whose they are.
    pub(super) fn new(engine: Arc<Engine>) -> Self {
        let pages = stream::try_unfold((engine, Some(None)), |(engine, cursor)| async move {
            let Some(cursor) = cursor else { return Ok::<_, StoreError>(None) };
            let asked = Instant::now();
            let page = page(&engine, cursor).await?;
            let took = asked.elapsed();
            let mut doubts = Vec::new();
            for (id, entry) in page.records {
                let mut found = Found::by_read(entry);
                if is_doubt(&engine, id, &mut found).await {
                    doubts.push(Ok(Doubt::new(id, &found, None)));
                }
            }
            rest(&engine, took).await;
            Ok(Some((stream::iter(doubts), (engine, page.next.map(Some)))))
        });
        Self(pages.try_flatten().fuse().boxed())
    }
}

impl Stream for Doubts {
    type Item = Result<Doubt, StoreError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Doubts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Doubts").finish_non_exhaustive()
    }
}

async fn page(engine: &Engine, cursor: Option<Bytes>) -> Result<Page, StoreError> {
    for pause in PAUSES_MS {
        match engine.scan(cursor.clone()).await {
            Err(error) if error.kind() != StoreErrorKind::Unsupported => {
                sleep(Duration::from_millis(pause)).await;
            }
            page => return page,
        }
    }
    engine.scan(cursor).await
}

/// A record whose row cannot be probed counts as a doubt. Whoever settles it probes it again.
async fn is_doubt(engine: &Engine, id: RecordId, found: &mut Found) -> bool {
    let at_worst = machine::state_of(&Found { in_transaction: Some(false), ..found.clone() });
    if at_worst != Some(RecordState::InDoubt) {
        return false;
    }
    let notes = Unsettled::decode(&found.value).and_then(|doubt| doubt.notes);
    if notes.is_some_and(|notes| notes.namespace != engine.terms.namespace) {
        return false;
    }
    if machine::state_of(found).is_none() {
        found.in_transaction = engine.probe(id).await.ok();
    }
    found.in_transaction != Some(true)
}

/// Requests queue behind a page at the store, so while there are any they get half the time.
async fn rest(engine: &Engine, page_took: Duration) {
    if engine.shared.tasks.is_idle() || page_took < Duration::from_millis(1) {
        // A store that is always ready must not keep the thread to itself.
        return tokio::task::yield_now().await;
    }
    sleep(page_took.min(LONGEST_REST)).await;
}
