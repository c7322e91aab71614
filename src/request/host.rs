//! The host name that a request was sent to.

use std::net::IpAddr;

use http::HeaderName;
use http::header::HOST;
use http::request::Parts;
use http::uri::Authority;

use crate::digest;
use crate::format::Tag;

const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");

/// The host and port in one spelling: lower case, with no final dot.
pub(super) fn parse(text: &[u8]) -> Option<(String, Option<u16>)> {
    let authority = Authority::try_from(text.trim_ascii()).ok()?;
    Some((authority.host().trim_end_matches('.').to_ascii_lowercase(), authority.port_u16()))
}

/// Stands for every name by which the application could pick a tenant. An IP address is no name,
/// since a load balancer may send each try to another one.
pub(crate) fn tag(head: &Parts) -> Option<Tag> {
    let in_uri = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    // One pass over a request's few headers is quicker than hashing both names.
    let in_headers =
        head.headers.iter().filter(|(name, _)| *name == HOST || *name == FORWARDED_HOST);
    // Each proxy adds the name that it saw. The client can write the first, so they all count.
    let in_headers = in_headers.flat_map(|(_, value)| value.as_bytes().split(|b| *b == b','));
    let mut names: Vec<_> = in_uri.into_iter().chain(in_headers).filter_map(name).collect();
    names.sort_unstable();
    names.dedup();
    let digest =
        (!names.is_empty()).then(|| digest::of_fields(names.iter().map(String::as_bytes)))?;
    digest.first_chunk().copied()
}

fn name(text: &[u8]) -> Option<String> {
    let (name, _) = parse(text)?;
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_err().then_some(name)
}
