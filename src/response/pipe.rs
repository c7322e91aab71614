//! Carries a streamed body from the task that reads it to the client.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::BoxError;

/// What a queued chunk costs beside its bytes, so that tiny chunks are bounded too.
const CHUNK_OVERHEAD: usize = 128;

pub(super) enum Piece {
    Data(Bytes),
    End(End),
}

pub(crate) enum End {
    /// With the trailers.
    Complete(Option<HeaderMap>),
    Broken(BoxError),
}

impl End {
    pub(super) fn broken(why: &'static str) -> Self {
        Self::Broken(io::Error::other(why).into())
    }

    pub(crate) fn overrun() -> Self {
        Self::broken("the response's body went on past `max_run`")
    }

    pub(crate) fn into_trailers(self) -> Option<HeaderMap> {
        match self {
            Self::Complete(trailers) => trailers,
            Self::Broken(_) => None,
        }
    }
}

type Message = (Piece, Option<OwnedSemaphorePermit>);

/// The sender may be `read_ahead` bytes ahead of the client, so a stalled client does not keep
/// a storable response from being stored.
pub(super) fn pipe(read_ahead: usize, length: Option<u64>) -> (Sender, Receiver) {
    let capacity = read_ahead.saturating_mul(2).min(1 << 28);
    let (sender, receiver) = mpsc::unbounded_channel();
    let room = Arc::new(Semaphore::new(capacity));
    (Sender { sender, room, capacity }, Receiver { receiver, length_left: length, ended: false })
}

pub(crate) struct Sender {
    sender: mpsc::UnboundedSender<Message>,
    room: Arc<Semaphore>,
    capacity: usize,
}

impl Sender {
    /// Waits for room. Once the client has gone, the chunk is dropped.
    pub(super) async fn send(&self, chunk: Bytes) {
        let cost = (chunk.len() + CHUNK_OVERHEAD).min(self.capacity) as u32;
        tokio::select! {
            biased;
            () = self.sender.closed() => {}
            permit = Arc::clone(&self.room).acquire_many_owned(cost) => {
                let _ = self.sender.send((Piece::Data(chunk), permit.ok()));
            }
        }
    }

    pub(crate) fn finish(self, last: Bytes, end: End) {
        if !last.is_empty() {
            let _ = self.sender.send((Piece::Data(last), None));
        }
        let _ = self.sender.send((Piece::End(end), None));
    }
}

pub(crate) struct Receiver {
    receiver: mpsc::UnboundedReceiver<Message>,
    length_left: Option<u64>,
    ended: bool,
}

impl http_body::Body for Receiver {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let piece = ready!(self.receiver.poll_recv(cx)).map(|(piece, _permit)| piece);
        self.ended = !matches!(piece, Some(Piece::Data(_)));
        Poll::Ready(match piece {
            Some(Piece::Data(chunk)) => {
                self.length_left =
                    self.length_left.map(|left| left.saturating_sub(chunk.len() as u64));
                Some(Ok(Frame::data(chunk)))
            }
            Some(Piece::End(End::Complete(trailers))) => trailers.map(Frame::trailers).map(Ok),
            Some(Piece::End(End::Broken(error))) => Some(Err(error)),
            None => Some(Err(io::Error::other("the server is shutting down").into())),
        })
    }

    fn size_hint(&self) -> SizeHint {
        self.length_left.map(SizeHint::with_exact).unwrap_or_default()
    }
}
