//! What an operator can do about a record.

use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};

use super::OnceLayer;
use crate::engine::Kind;
use crate::response::stored::{Draft, Stored};
use crate::store::StoreError;
use crate::{RecordId, RecordState, ResolveError};

/// A record as [`OnceLayer::inspect`] found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// Where it is in its life.
    pub state: RecordState,
    /// How much longer the store keeps it.
    pub time_left: Duration,
    /// The status of the response, if it is done.
    pub status: Option<StatusCode>,
}

/// What an operator found out about a run in doubt.
#[derive(Debug)]
#[non_exhaustive]
pub enum Resolution<T = Response<Bytes>> {
    /// It had no effect, so the next retry runs.
    NoEffect,
    /// It took effect, and retries get this response or value.
    Done(T),
}

impl OnceLayer {
    /// Looks at a record, such as one that an `in-doubt` refusal names.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn inspect(&self, id: &RecordId) -> Result<Inspection, StoreError> {
        let seen = self.0.engine(Kind::Key).inspect(*id, is_readable).await?;
        let status = Stored::decode(&seen.answer).map(|stored| stored.status);
        Ok(Inspection { state: seen.state, time_left: seen.time_left, status })
    }

    /// Settles a record that is in doubt.
    ///
    /// # Errors
    ///
    /// If the record is not in doubt, the response is past `max_response_body`, or the store fails.
    pub async fn resolve(&self, id: &RecordId, resolution: Resolution) -> Result<(), ResolveError> {
        let options = &self.0.options;
        let answer = match resolution {
            Resolution::NoEffect => None,
            Resolution::Done(response) if response.body().len() > options.max_response_body => {
                return Err(ResolveError::TooLarge);
            }
            Resolution::Done(response) => {
                let (head, body) = response.into_parts();
                Some(Draft::new(&head, options.keep(), body.len() as u64).whole(&body, None))
            }
        };
        self.0.engine(Kind::Key).resolve(*id, answer, is_readable).await
    }
}

fn is_readable(answer: &Bytes) -> bool {
    Stored::decode(answer).is_some()
}
