//! Finding the record that a request asks for.

use std::borrow::Cow;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Method};

use super::options::{Identity, Options};
use super::token;
use crate::body::SendBody;
use crate::digest::{self, Digest};
use crate::engine::Kind;
use crate::format::Origin;
use crate::request::payload::{self, Fingerprint, LongHeader};
use crate::request::{User, buffer, host, key};
use crate::response::grpc;
use crate::response::replay::Replays;
use crate::response::stored::{Cookies, Keep};
use crate::{Attempt, Body, Protocol, RecordId, Rejection, RejectionKind};

/// A request that is a submit.
pub(super) struct Identified<'a> {
    pub(super) kind: Kind,
    pub(super) id: RecordId,
    pub(super) payload: Option<Digest>,
    pub(super) origin: Origin,
    pub(super) key: Option<Cow<'a, str>>,
    pub(super) path: Cow<'a, str>,
    pub(super) replays: Replays,
    pub(super) keep: Keep,
}

impl Options {
    /// Whether the head alone shows that the request is no submit. It allocates nothing.
    pub(super) fn passes(&self, head: &Parts) -> bool {
        head.method.is_safe() || !self.may_be_submit(head) || self.http.skips(head)
    }

    /// Whether a request that passes does so only for want of a key.
    pub(super) fn lacks_key(&self, head: &Parts) -> bool {
        !head.method.is_safe() && !self.http.skips(head)
    }

    /// Whether a handler that needs a guard should tell a request with no key to send one.
    pub(super) fn marks_keyless(&self) -> bool {
        self.setup.is_transactional || self.http.protocol != Protocol::Http
    }

    fn may_be_submit(&self, head: &Parts) -> bool {
        match self.identity {
            Identity::Key | Identity::Token | Identity::Content => true,
            Identity::KeyIfPresent | Identity::KeyOrContent => {
                self.setup.is_resumable
                    || self.key_from.is_some()
                    || self.content_counts(head)
                    || self.key_headers().iter().any(|name| head.headers.contains_key(name))
            }
        }
    }

    fn key_headers(&self) -> &[HeaderName] {
        match &self.key_header {
            Some(name) => std::slice::from_ref(name),
            // Such a layer is around routes that may repeat, where the other may mean anything.
            None if self.identity == Identity::KeyIfPresent => &key::HEADERS[..1],
            None => &key::HEADERS,
        }
    }

    fn content_counts(&self, head: &Parts) -> bool {
        match self.identity {
            Identity::Content => true,
            // In gRPC and the other protocols, reads are POSTs too. With no payload, all requests
            // would look alike.
            Identity::KeyOrContent => {
                matches!(head.method, Method::POST | Method::PATCH)
                    && !self.ignores_payload()
                    && self.http.protocol == Protocol::Http
                    && !grpc::is_grpc(&head.headers)
            }
            _ => false,
        }
    }

    /// `None` is a request whose body shows that it is no submit. What can be refused by the head
    /// is refused before the body is read.
    pub(super) async fn identify<'a, B: SendBody>(
        &self,
        head: &'a Parts,
        body: B,
    ) -> Result<(Option<Identified<'a>>, Body<B>), Rejection> {
        if head.extensions.get::<Attempt>().is_some_and(|outer| outer.0.is_submit()) {
            return Err(Rejection::misconfigured(
                "one OnceLayer is inside another: give each route its own with `route_layer`, \
                 or use `skip_path` for this route in the outer one",
            ));
        }
        let user = self.http.scope.find(head)?;
        let key_from = self.key_from.as_ref().filter(|_| self.identity != Identity::Content);
        let mut key = match self.identity {
            Identity::Content | Identity::Token => None,
            _ if key_from.is_some() => None,
            _ => self.required(self.key_in(&head.headers)?)?,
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
        let is_submit =
            key.is_some() || self.identity == Identity::Token || self.content_counts(head);
        Ok((is_submit.then(|| self.submit(head, &bytes, &user, key)).transpose()?, body))
    }

    pub(super) fn key_in<'a>(
        &self,
        headers: &'a HeaderMap,
    ) -> Result<Option<Cow<'a, str>>, Rejection> {
        key::from_header(headers, self.key_headers())
    }

    fn required<'a>(&self, key: Option<Cow<'a, str>>) -> Result<Option<Cow<'a, str>>, Rejection> {
        let is_needed = match self.identity {
            Identity::Key => true,
            Identity::Token => false,
            _ => self.setup.is_resumable,
        };
        if key.is_none() && is_needed { Err(key::missing()) } else { Ok(key) }
    }

    fn submit<'a>(
        &self,
        head: &'a Parts,
        body: &Bytes,
        user: &User<'_>,
        key: Option<Cow<'a, str>>,
    ) -> Result<Identified<'a>, Rejection> {
        let whole_path = self.http.path(head);
        let (method, path) = (head.method.as_str().as_bytes(), whole_path.as_bytes());
        let Fingerprint { digest: payload, order } =
            self.payload.fingerprint(head, body).map_err(|LongHeader| {
                let detail = "A header of a multipart field has more than 64 parameters.";
                Rejection::new(RejectionKind::BodyUnreadable, detail)
            })?;
        let payload = self.with_headers(payload, &head.headers);
        let payload_bytes = payload.as_ref().map_or(&[][..], |digest| digest);
        let id = |kind, identity: &[&[u8]]| user.record_id(&self.setup.namespace, kind, identity);
        let (kind, id, payload, key) = match key {
            key if self.identity == Identity::Token => {
                let token = token::find(head, body, || match self.key_from {
                    Some(_) => Ok(key),
                    None => self.key_in(&head.headers),
                })?;
                // A token is issued before its route is known, so the route joins the payload.
                let payload = digest::of_fields([method, path, payload_bytes]);
                (Kind::Token, id(Kind::Token, &[&token]), Some(payload), None)
            }
            Some(key) => {
                (Kind::Key, id(Kind::Key, &[method, path, key.as_bytes()]), payload, Some(key))
            }
            None => {
                let id = self.content_id(id(Kind::Content, &[method, path, payload_bytes]));
                (Kind::Content, id, None, None)
            }
        };

        let replays = match kind {
            _ if !self.replays() => Replays::Never,
            // Without a key, nothing shows that two equal requests came from one person.
            Kind::Content if !user.is_person() => Replays::Never,
            Kind::Content if self.identity != Identity::Content || head.method != Method::POST => {
                Replays::DoubleClicks
            }
            _ => Replays::Always,
        };
        let keep = match self.keep() {
            _ if replays == Replays::Never => Keep::STATUS_ONLY,
            keep if keep.cookies == Cookies::Dropped && kind != Kind::Key && user.is_person() => {
                Keep { cookies: Cookies::Aside, ..keep }
            }
            keep => keep,
        };
        let origin = Origin { host: self.is_host_bound.then(|| host::tag(head)).flatten(), order };
        Ok(Identified { kind, id, payload, origin, key, path: whole_path, replays, keep })
    }

    /// Adds the compared headers to a payload's digest.
    fn with_headers(&self, payload: Option<Digest>, headers: &HeaderMap) -> Option<Digest> {
        let compared = &self.compared_headers;
        let present = || compared.iter().filter(|name| headers.contains_key(*name));
        // Such a request keeps its digest, so its retries survive the deploy that adds the setting.
        if compared.is_empty() || payload.is_some() && present().next().is_none() {
            return payload;
        }
        let mut fields = vec![b"headers".to_vec(), payload.map(Vec::from).unwrap_or_default()];
        for name in present() {
            // A proxy may join a header's lines in this way.
            let lines = headers.get_all(name).iter().map(|line| line.as_bytes().trim_ascii());
            fields.extend([name.as_str().into(), lines.collect::<Vec<_>>().join(&b", "[..])]);
        }
        Some(digest::of_fields(fields.iter().map(Vec::as_slice)))
    }
}
