//! Finding the records that are in doubt.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::machine::{self, Found, RecordState};
use super::notes::Notes;
use super::record::Record;
use super::shared::Engine;
use crate::RecordId;
use crate::store::{Page, StoreError, StoreErrorKind, Written};

/// A long listing should outlast a failover. These add up to about six seconds.
const PAUSES_MS: [u64; 5] = [50, 250, 1000, 2000, 3000];
const LONGEST_REST: Duration = Duration::from_millis(100);

impl Engine {
    /// The doubts of this namespace, and those that do not say whose they are.
    pub(crate) fn doubts(
        self: Arc<Self>,
    ) -> impl Stream<Item = Result<(RecordId, Found), StoreError>> + Send + 'static {
        let pages = stream::try_unfold((self, Some(None)), |(engine, cursor)| async move {
            let Some(cursor) = cursor else { return Ok::<_, StoreError>(None) };
            let asked = Instant::now();
            let page = engine.page(cursor).await?;
            let took = asked.elapsed();
            let mut doubts = Vec::new();
            for (id, entry) in page.records {
                let mut found = Found::by_read(entry);
                if engine.is_own(&found)
                    && engine.state_of(id, &mut found).await? == RecordState::InDoubt
                {
                    doubts.push(Ok((id, found)));
                }
            }
            engine.rest(took).await;
            Ok(Some((stream::iter(doubts), (engine, page.next.map(Some)))))
        });
        pages.try_flatten()
    }

    async fn page(&self, cursor: Option<Bytes>) -> Result<Page, StoreError> {
        for pause in PAUSES_MS {
            match self.scan(cursor.clone()).await {
                Err(error) if error.kind() != StoreErrorKind::Unsupported => {
                    sleep(Duration::from_millis(pause)).await;
                }
                page => return page,
            }
        }
        self.scan(cursor).await
    }

    /// Requests queue behind a page at the store, so while there are any they get half the time.
    async fn rest(&self, page_took: Duration) {
        if self.shared.tasks.is_idle() || page_took < Duration::from_millis(1) {
            // A store that is always ready must not keep the thread to itself.
            return tokio::task::yield_now().await;
        }
        sleep(page_took.min(LONGEST_REST)).await;
    }

    fn is_own(&self, found: &Found) -> bool {
        let notes = Record::decode(&found.value).and_then(|(_, rest)| Notes::decode(rest));
        notes.is_none_or(|notes| notes.namespace == self.terms.namespace)
    }

    /// Whether this instance is the one to do the work that `id` names, for `length`.
    pub(crate) async fn take_turn(
        &self,
        id: RecordId,
        length: Duration,
    ) -> Result<bool, StoreError> {
        let swap = machine::take_turn(id, rand::random(), length);
        let sent = swap.write.value.clone();
        Ok(!matches!(self.write(swap).await?, Written::Found(found) if found != sent))
    }
}
