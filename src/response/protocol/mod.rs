//! The protocols that send reads as POSTs, and can report an error inside a 200.

pub(crate) mod connect;
mod graphql;
mod json_rpc;
mod reply;

use bytes::Bytes;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderValue};

pub(super) use self::reply::Reply;
use crate::body::Chunks;

/// A longer reply still reaches its client, but its outcome is unknown.
const MAX_REPLY: usize = 16 << 20;

/// What a route speaks on top of HTTP. See the [manual](crate::manual::protocols).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Plain HTTP or gRPC, where the status says how a request ended.
    #[default]
    Http,
    /// GraphQL with JSON responses, single or in batches.
    GraphQl,
    /// JSON-RPC, with single calls or batches.
    JsonRpc,
    /// Connect, with unary calls and streams. Refusals are sent as Connect errors.
    Connect,
}

impl Protocol {
    /// Asks the handler not to compress a reply that the layer will have to read.
    pub(crate) fn ask_for_plain_reply(self, request: &mut HeaderMap) {
        let is_stream = match self {
            Self::GraphQl | Self::JsonRpc => false,
            Self::Connect if connect::is_stream(request) => true,
            Self::Http | Self::Connect => return,
        };
        let of_messages = is_stream.then_some(connect::ACCEPT_ENCODING);
        for name in of_messages.into_iter().chain([ACCEPT_ENCODING]) {
            // Fails only for a map that is already as large as a map can be.
            let _ = request.try_insert(name, HeaderValue::from_static("identity"));
        }
    }

    /// How to read a 2xx response with these headers, if its body can hold an error.
    pub(super) fn parser(self, response: &HeaderMap) -> Option<Parser> {
        match self {
            Self::Http => None,
            Self::GraphQl => Some(graphql::parse),
            Self::JsonRpc => Some(json_rpc::parse),
            Self::Connect => connect::is_stream(response).then_some(connect::parse as Parser),
        }
    }
}

/// Gives `None` for a body that is not a reply of its protocol.
pub(super) type Parser = fn(&[u8]) -> Option<Reply>;

/// Keeps a copy of a body as it passes, to parse it at its end.
pub(super) struct Reader {
    parse: Parser,
    /// `None` once it is too long.
    body: Option<Chunks>,
    reply: Option<Reply>,
}

impl Reader {
    pub(super) fn new(parse: Parser) -> Self {
        Self { parse, body: Some(Chunks::default()), reply: None }
    }

    pub(super) fn read(&mut self, chunk: &Bytes) {
        self.body = self.body.take().filter(|body| body.len() + chunk.len() <= MAX_REPLY);
        if let Some(body) = &mut self.body {
            body.push(chunk.clone());
        }
    }

    /// What the body says. Call it only once the whole body has been read.
    pub(super) fn reply(&mut self) -> Reply {
        *self.reply.get_or_insert_with(|| {
            self.body.take().and_then(|mut body| (self.parse)(&body.take())).unwrap_or_else(|| {
                tracing::warn!(
                    "a response's outcome is unknown, because its body is compressed, longer than \
                     16 MiB, or not in the layer's `protocol`"
                );
                Reply::Unreadable
            })
        })
    }
}
