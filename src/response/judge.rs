//! What a response says of its run, by its stated outcome or its status.

use http::StatusCode;
use http::header::RETRY_AFTER;
use http::response::Parts;

use super::grpc;
use super::outcome::Outcome;
use super::protocol::{Parser, Protocol, Reply};
use super::rejection::{Rejection, RejectionKind};
use crate::engine::Ruling;

/// Holds what the head says until the body has ended, since gRPC's status can follow it.
#[derive(Clone, Copy)]
pub(crate) struct Judge {
    pub(super) by_head: Option<Ruling>,
    /// What a refusal that a retry would only meet again counts as.
    refusal: Ruling,
    /// The program has said so, and it is not a guess from a status.
    pub(super) is_stated: bool,
    /// It is another service's `in-flight`, so the effect is under way there.
    pub(crate) is_under_way: bool,
    /// Present if the head looks like a success, and the body may say otherwise.
    pub(super) parser: Option<Parser>,
}

impl Judge {
    /// `classified` is what `classify` said, if the response states no outcome.
    pub(crate) fn new(
        head: &Parts,
        classified: Option<Outcome>,
        keeps_refusals: bool,
        finals: &[u16],
        protocol: Protocol,
    ) -> Self {
        // Another service's `in-flight` or `busy`, passed on by the handler, is not final.
        let relayed = head.headers.get(Rejection::CODE_HEADER);
        let invites_retry = relayed.is_some() && head.headers.contains_key(RETRY_AFTER);
        // Connect sends `aborted`, which invites a retry, as 409.
        let passes =
            head.status == StatusCode::CONFLICT && (invites_retry || protocol == Protocol::Connect);
        let refusal = match (passes, keeps_refusals) {
            (true, _) => Ruling::NoEffect,
            (false, true) => Ruling::FinalRefusal,
            (false, false) => Ruling::Refused,
        };
        let by_status = || match head.status {
            // The other service's `on_reject` can give its refusals any status.
            _ if relayed.is_some_and(|code| code == RejectionKind::InDoubt.code()) => {
                Some(Ruling::Unknown)
            }
            StatusCode::OK if grpc::is_grpc(&head.headers) => {
                grpc::status(&head.headers).map(|code| by_grpc_status(code, refusal))
            }
            status if invites_retry && status.as_u16() < 400 => Some(Ruling::Unknown),
            status => Some(by_http_status(status, refusal, finals)),
        };
        let stated = head.extensions.get::<Outcome>().copied();
        // A layer's refusal states an outcome too, but knows nothing of what the handler did.
        let is_handlers = || head.extensions.get::<Rejection>().is_none();
        let by_head = match stated.or(classified) {
            Some(Outcome::Done) => Some(Ruling::TookEffect),
            Some(Outcome::Failed) => Some(match by_status() {
                Some(Ruling::FinalRefusal | Ruling::Refused) if is_handlers() => Ruling::Refused,
                _ => Ruling::NoEffect,
            }),
            Some(Outcome::Unknown) => Some(Ruling::Unknown),
            None => by_status(),
        };
        let is_stated = (stated.is_some() && is_handlers()) || classified == Some(Outcome::Unknown);
        let is_under_way =
            relayed.is_some_and(|code| code == RejectionKind::InFlight.code()) && is_handlers();
        let parser = protocol.parser(&head.headers).filter(|_| {
            head.status.is_success() && by_head == Some(Ruling::TookEffect) && stated.is_none()
        });
        let by_head = by_head.filter(|_| parser.is_none());
        Self { by_head, refusal, is_stated, is_under_way, parser }
    }

    pub(super) fn rule_reply(self, reply: Reply) -> Ruling {
        match reply {
            Reply::Succeeded => Ruling::TookEffect,
            Reply::NotRun => Ruling::NoEffect,
            Reply::Failed | Reply::PartlyFailed | Reply::Unreadable => Ruling::Unknown,
            // As with a unary call, no error is kept for retries.
            Reply::StreamError { code, had_message } => {
                Self { refusal: Ruling::Refused, ..self }.rule(Some(code), had_message)
            }
        }
    }

    pub(super) fn rule(self, grpc_status: Option<u8>, had_data: bool) -> Ruling {
        self.by_head.unwrap_or_else(|| match grpc_status {
            Some(grpc::OK) => Ruling::TookEffect,
            // These two are how servers report a successful reply that was too large to send.
            None | Some(grpc::OUT_OF_RANGE | grpc::RESOURCE_EXHAUSTED) => Ruling::Unknown,
            // An error after messages comes in the middle of the work.
            Some(_) if had_data => Ruling::Unknown,
            Some(code) => by_grpc_status(code, self.refusal),
        })
    }
}

fn by_http_status(status: StatusCode, refusal: Ruling, finals: &[u16]) -> Ruling {
    match status.as_u16() {
        ..400 => Ruling::TookEffect,
        status if finals.contains(&status) => refusal,
        // The client left, or a proxy gave up, which says nothing of the effect.
        408 | 499 => Ruling::Unknown,
        429 | 501 => Ruling::NoEffect,
        503 => Ruling::Unavailable,
        400..=498 => Ruling::Refused,
        _ => Ruling::Unknown,
    }
}

fn by_grpc_status(code: u8, refusal: Ruling) -> Ruling {
    match code {
        grpc::OK => Ruling::TookEffect,
        grpc::ALREADY_EXISTS | grpc::FAILED_PRECONDITION => refusal,
        grpc::INVALID_ARGUMENT
        | grpc::NOT_FOUND
        | grpc::PERMISSION_DENIED
        | grpc::UNAUTHENTICATED => Ruling::Refused,
        grpc::RESOURCE_EXHAUSTED | grpc::ABORTED | grpc::OUT_OF_RANGE | grpc::UNIMPLEMENTED => {
            Ruling::NoEffect
        }
        grpc::UNAVAILABLE => Ruling::Unavailable,
        _ => Ruling::Unknown,
    }
}
