//! Finding the record that a request asks for.

use std::borrow::Cow;

use bytes::Bytes;
use http::Method;
use http::request::Parts;

use super::options::Options;
use super::{Identity, token};
use crate::digest::{self, Digest};
use crate::engine::{Kind, Subject};
use crate::guard::SendBody;
use crate::request::{User, buffer, key, payload};
use crate::response::grpc;
use crate::{Attempt, Body, Rejection, RejectionKind};

pub(super) struct Submit<'a> {
    pub(super) kind: Kind,
    pub(super) subject: Subject,
    pub(super) key: Option<Cow<'a, str>>,
    /// Whether its response is stored and given to duplicates.
    pub(super) replays: bool,
    pub(super) path: Cow<'a, str>,
}

impl Options {
    /// Whether the head alone shows that the request is no submit. It allocates nothing.
    pub(super) fn passes(&self, head: &Parts) -> bool {
        if head.method.is_safe() {
            return true;
        }
        let may_have_key =
            || self.key_from.is_some() || head.headers.contains_key(&self.key_header);
        let is_submit = match self.identity {
            Identity::Key | Identity::Token => true,
            _ if self.recovery.resumable => true,
            Identity::KeyIfPresent | Identity::KeyOrContent => {
                may_have_key() || self.content_counts(head)
            }
            Identity::Content => self.content_counts(head),
        };
        !is_submit || self.settings.skips(head)
    }

    fn content_counts(&self, head: &Parts) -> bool {
        head.method == Method::POST
            && match self.identity {
                Identity::Content => true,
                // In gRPC reads are POSTs too. With no payload, all requests would look alike.
                Identity::KeyOrContent => !self.ignores_payload() && !grpc::is_grpc(&head.headers),
                _ => false,
            }
    }

    /// `None` is a request whose body shows that it is no submit. What can be refused by the head
    /// is refused before the body is read.
    pub(super) async fn identify<'a, B: SendBody>(
        &self,
        head: &'a Parts,
        body: B,
    ) -> Result<(Option<Submit<'a>>, Body<B>), Rejection> {
        let outer = head.extensions.get::<Attempt>();
        if outer.is_some_and(|outer| outer.is_submit) {
            return Err(Rejection::misconfigured(
                "one OnceLayer is inside another: give each route its own with `route_layer`, \
                 or `skip` this route in the outer one",
            ));
        }
        let user = self.settings.scope.find(head)?;
        let key_from = self.key_from.as_ref().filter(|_| self.identity != Identity::Content);
        let mut key = match self.identity {
            Identity::Content | Identity::Token => None,
            _ if key_from.is_some() => None,
            _ => self.required(key::from_header(&head.headers, &self.key_header)?)?,
        };

        let token_is_in_form = self.identity == Identity::Token && payload::is_form(head);
        let (bytes, body) = if self.ignores_payload() && key_from.is_none() && !token_is_in_form {
            (Bytes::new(), Body::untouched(body))
        } else {
            buffer::read(&head.headers, body, &self.bounds()).await?
        };
        if let Some(find) = key_from {
            key =
                self.required(find(head, &bytes).map(|key| key::check(key.into())).transpose()?)?;
        }
        let mut submit = self.submit(head, &bytes, &user, key)?;
        if let Some(submit) = &mut submit {
            submit.subject.outer = Attempt::enclosing_lock().or_else(|| outer?.lease.clone());
        }
        Ok((submit, body))
    }

    fn required<'a>(&self, key: Option<Cow<'a, str>>) -> Result<Option<Cow<'a, str>>, Rejection> {
        let is_needed = match self.identity {
            Identity::Key => true,
            Identity::Token => false,
            _ => self.recovery.resumable,
        };
        if key.is_none() && is_needed {
            return Err(Rejection::new(
                RejectionKind::KeyMissing,
                "This request needs an idempotency key.",
            ));
        }
        Ok(key)
    }

    fn submit<'a>(
        &self,
        head: &'a Parts,
        body: &Bytes,
        user: &User<'_>,
        key: Option<Cow<'a, str>>,
    ) -> Result<Option<Submit<'a>>, Rejection> {
        if key.is_none() && self.identity != Identity::Token && !self.content_counts(head) {
            return Ok(None);
        }
        let whole_path = self.matching.path(head);
        let (method, path) = (head.method.as_str().as_bytes(), whole_path.as_bytes());
        let payload = self.matching.digest(self.payload.digest(head, body), &head.headers);
        let payload_bytes = payload.as_ref().map_or(&[][..], |digest| digest);
        let subject = |kind, identity: &[&[u8]], payload: Option<Digest>| {
            let id = user.record_id(&self.settings.namespace, kind, identity);
            let id = if kind == Kind::Content { self.content_id(id) } else { id };
            (kind, Subject { id, payload, outer: None })
        };
        let ((kind, subject), key) = match key {
            key if self.identity == Identity::Token => {
                // A token is issued before its route is known, so the route joins the payload.
                let payload = digest::of_fields([method, path, payload_bytes]);
                let token = token::find(head, body, || match self.key_from {
                    Some(_) => Ok(key),
                    None => key::from_header(&head.headers, &self.key_header),
                })?;
                (subject(Kind::Token, &[&token], Some(payload)), None)
            }
            Some(key) => (subject(Kind::Key, &[method, path, key.as_bytes()], payload), Some(key)),
            None => (subject(Kind::Content, &[method, path, payload_bytes], None), None),
        };
        // Without a key, nothing shows that two strangers' equal requests came from one of them.
        let may_be_anothers = kind == Kind::Content && user.is_among_strangers();
        Ok(Some(Submit {
            kind,
            subject,
            key,
            path: whole_path,
            replays: self.replays() && !may_be_anothers,
        }))
    }
}
