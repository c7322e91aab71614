//! Reading a handler's body, keeping a copy for duplicates while it fits.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use tokio::task::coop;

use super::grpc::{self, Frames};
use super::judge::Judge;
use super::pipe::{self, End, Piece, Receiver, Sender};
use super::protocol::{Reader, Reply};
use super::stored::{Draft, Keep};
use crate::BoxError;
use crate::body::Chunks;
use crate::engine::{Report, Ruling};

/// A body this small is read in place even if it is not kept, which saves a task.
const MIN_READ_AHEAD: usize = 1 << 16;

pub(crate) struct Capture<B> {
    body: Pin<Box<B>>,
    /// Read, and not yet on its way to the client.
    unsent: Chunks,
    /// Sent, and kept for the record. `None` once it no longer fits.
    sent: Option<Chunks>,
    length: u64,
    /// The length at which the client takes the response for whole, where that is known.
    declared: Option<u64>,
    exact_hint: Option<u64>,
    read_ahead: usize,
    draft: Draft,
    judge: Judge,
    /// For gRPC-Web, where the head has left the outcome open.
    frames: Option<Box<Frames>>,
    /// For a protocol that reports errors in the body.
    reader: Option<Box<Reader>>,
}

impl<B> Capture<B>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    pub(crate) fn new(head: &Parts, body: B, judge: Judge, keep: Keep) -> Self {
        let exact_hint = body.size_hint().exact();
        let bodiless = matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        let content_length = || head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
        let is_web = judge.by_head.is_none() && grpc::is_web(&head.headers);
        Self {
            body: Box::pin(body),
            unsent: Chunks::default(),
            sent: Some(Chunks::default()),
            length: 0,
            declared: if bodiless { Some(0) } else { content_length().or(exact_hint) },
            exact_hint,
            read_ahead: keep.max_body.unwrap_or(0).max(MIN_READ_AHEAD),
            draft: Draft::new(head, keep, exact_hint.unwrap_or(0)),
            judge,
            frames: is_web.then(|| Box::new(Frames::new(grpc::is_web_text(&head.headers)))),
            reader: judge.parser.map(|parser| Box::new(Reader::new(parser))),
        }
    }

    /// Whether the client would take the head alone for the whole response.
    pub(crate) fn head_is_all(&self) -> bool {
        self.declared == Some(0)
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Piece> {
        let end = |end| Poll::Ready(Piece::End(end));
        if self.body.is_end_stream() {
            return end(End::Complete(None));
        }
        let Ok(poll) = catch_unwind(AssertUnwindSafe(|| self.body.as_mut().poll_frame(cx))) else {
            return end(End::broken("the response's body panicked"));
        };
        match ready!(poll).map(|frame| frame.map(http_body::Frame::into_data)) {
            Some(Ok(Ok(chunk))) => {
                self.length = self.length.saturating_add(chunk.len() as u64);
                if let Some(frames) = &mut self.frames {
                    frames.read(&chunk);
                }
                if let Some(reader) = &mut self.reader {
                    reader.read(&chunk);
                }
                Poll::Ready(Piece::Data(chunk))
            }
            Some(Ok(Err(frame))) => end(End::Complete(frame.into_trailers().ok())),
            Some(Err(error)) => end(End::Broken(error.into())),
            None => end(End::Complete(None)),
        }
    }

    /// Reads to the end, or gives `None` if more data follows what there is room for.
    pub(crate) fn poll_ahead(&mut self, cx: &mut Context<'_>) -> Poll<Option<End>> {
        for chunks in 1_u64.. {
            // A body that is always ready must not keep the thread to itself.
            if chunks.is_multiple_of(32) {
                ready!(coop::poll_proceed(cx)).made_progress();
            }
            let was_full = self.unsent.len() > self.read_ahead;
            match ready!(self.poll_piece(cx)) {
                Piece::Data(chunk) => self.unsent.push(chunk),
                Piece::End(end) => return Poll::Ready(Some(end)),
            }
            if was_full {
                break;
            }
        }
        Poll::Ready(None)
    }

    pub(crate) fn pipe(&self) -> (Sender, Receiver) {
        pipe::pipe(self.read_ahead, self.exact_hint)
    }

    /// Sends the body on as it is made, but for a last chunk that would make it look whole.
    pub(crate) async fn stream(&mut self, client: &Sender) -> End {
        loop {
            let withheld = self.declared.is_some_and(|declared| self.length >= declared);
            if !withheld && self.unsent.len() > 0 {
                let chunk = self.unsent.take();
                self.sent =
                    self.sent.take().filter(|sent| self.draft.fits(sent.len() + chunk.len()));
                if let Some(sent) = &mut self.sent {
                    sent.push(chunk.clone());
                }
                client.send(chunk).await;
            }
            coop::consume_budget().await;
            match poll_fn(|cx| self.poll_piece(cx)).await {
                Piece::Data(chunk) if withheld && !chunk.is_empty() => {
                    return End::broken("the response's body is longer than it declared");
                }
                Piece::Data(chunk) => self.unsent.push(chunk),
                Piece::End(end) => return end,
            }
        }
    }

    /// The report for a response that the client will not get. Only a stated doubt still holds.
    pub(crate) fn broken(&self) -> Report {
        let is_stated = self.judge.is_stated && self.judge.by_head == Some(Ruling::Unknown);
        Report { is_stated, ..Report::unknown() }
    }

    /// The report for a body that goes on past what can be held, if the head gives one.
    pub(crate) fn conclude_early(&self, head: &Parts) -> Option<Report> {
        let answer = Draft::new(head, Keep::STATUS_ONLY, 0).status_only();
        Some(Report { ruling: self.judge.by_head?, answer, is_stated: self.judge.is_stated })
    }

    /// Whether a body that has been read whole is no success, though its client could find one in it.
    pub(crate) fn may_look_done(&mut self, trailers: Option<&HeaderMap>) -> bool {
        let reply = self.reader.as_mut().map(|reader| reader.reply());
        let lacks_status =
            |frames: &Frames| frames.status().or(trailers.and_then(grpc::status)).is_none();
        matches!(reply, Some(Reply::PartlyFailed | Reply::Unreadable))
            || self.frames.as_deref().is_some_and(lacks_status)
    }

    /// The report, and the bytes that the client has yet to get.
    pub(crate) fn conclude(mut self, end: &End) -> (Report, Bytes) {
        let unsent = self.unsent.take();
        let cut_short = self.declared.is_some_and(|declared| self.length < declared);
        let trailers = match end {
            End::Complete(trailers) => trailers.as_ref(),
            End::Broken(_) => None,
        };
        let answer = match (end, self.sent) {
            (End::Complete(_), Some(mut body))
                if !cut_short && self.draft.fits(body.len() + unsent.len()) =>
            {
                if body.len() == 0 {
                    self.draft.whole(&unsent, trailers)
                } else {
                    body.push(unsent.clone());
                    self.draft.whole(&body.take(), trailers)
                }
            }
            _ => self.draft.status_only(),
        };
        let status = trailers.and_then(grpc::status);
        let ruling = match (&mut self.reader, &self.frames) {
            (Some(_), _) if cut_short || matches!(end, End::Broken(_)) => Ruling::Unknown,
            (Some(reader), _) => self.judge.rule_reply(reader.reply()),
            (None, Some(frames)) => self.judge.rule(frames.status().or(status), frames.had_message),
            (None, None) => self.judge.rule(status, self.length > 0),
        };
        (Report { ruling, answer, is_stated: self.judge.is_stated }, unsent)
    }
}
