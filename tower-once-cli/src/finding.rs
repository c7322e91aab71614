//! What the operator found out, read from the flags of `resolve`.
//!
//! Whatever the store would not keep as it was given is refused here.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderName, HeaderValue, Response, StatusCode};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Number, Value};

use crate::arguments::Resolving;
use crate::failure::Failure;

/// The library's own default for a stored body.
const MAX_BODY: usize = 1 << 20;
/// The store drops most of these, and the server sets the length itself.
const UNSTORED_HEADERS: [&str; 11] = [
    "connection",
    "content-length",
    "date",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "set-cookie",
    "te",
    "transfer-encoding",
    "upgrade",
];

pub enum Finding {
    NoEffect,
    StepDone { name: String, value: Box<RawValue> },
    RequestDone(Response<Bytes>),
    JobDone(Value),
}

impl Finding {
    pub fn new(resolving: &Resolving) -> Result<Self, Failure> {
        if resolving.no_effect {
            return Ok(Self::NoEffect);
        }
        if let Some([name, json]) = resolving.step_done.as_deref() {
            return Ok(Self::StepDone { name: name.clone(), value: parse_json(json)? });
        }
        match (resolving.status, &resolving.value) {
            (Some(status), _) => response(status, resolving).map(Self::RequestDone),
            (None, Some(json)) => job_value(json).map(Self::JobDone),
            (None, None) => {
                Err(Failure::usage("--done needs --status for a request, or --value for a job"))
            }
        }
    }
}

pub fn too_large() -> Failure {
    Failure::refused(
        "that is too large to store: if the service has a higher limit, give it with --max-bytes",
    )
}

fn parse_json<T: serde::de::DeserializeOwned>(json: &str) -> Result<T, Failure> {
    serde_json::from_str(json).map_err(|error| {
        Failure::usage(format!(
            "the value is not JSON ({error}); in a shell, write a string as '\"text\"'"
        ))
    })
}

fn job_value(json: &str) -> Result<Value, Failure> {
    let value = parse_json(json)?;
    if !has_exact_numbers(&parse_json::<Box<RawValue>>(json)?) {
        return Err(Failure::usage("a number in --value has more digits than can be stored"));
    }
    Ok(value)
}

/// A job's value is stored by way of a `Value`, which rounds what does not fit into 64 bits.
fn has_exact_numbers(json: &RawValue) -> bool {
    let text = json.get();
    if let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text) {
        return members.into_values().all(has_exact_numbers);
    }
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        return items.into_iter().all(has_exact_numbers);
    }
    let digits = |number: &str| {
        let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    match text.parse::<Number>() {
        Ok(number) if number.is_f64() => {
            text.contains(['.', 'e', 'E']) && digits(text) == digits(&number.to_string())
        }
        _ => true,
    }
}

fn response(status: u16, resolving: &Resolving) -> Result<Response<Bytes>, Failure> {
    let limit = resolving.max_bytes.unwrap_or(MAX_BODY);
    let body = resolving.body.as_deref().map(|path| read_body(path, limit)).transpose()?;
    let mut response = Response::new(body.unwrap_or_default());
    *response.status_mut() =
        StatusCode::from_u16(status).map_err(|error| Failure::usage(error.to_string()))?;
    for line in &resolving.header {
        let (name, value) = header(line)?;
        let appended = response.headers_mut().try_append(name, value);
        appended.map_err(|_| Failure::usage("there are too many headers"))?;
    }
    if !response.body().is_empty() && !response.headers().contains_key(CONTENT_TYPE) {
        if let Err(error) = serde_json::from_slice::<IgnoredAny>(response.body()) {
            return Err(Failure::usage(format!(
                "the body is not JSON ({error}): correct it, or give its type, as in \
                 --header 'Content-Type: text/plain'"
            )));
        }
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    Ok(response)
}

fn read_body(path: &Path, limit: usize) -> Result<Bytes, Failure> {
    let mut body = Vec::new();
    File::open(path)
        .and_then(|file| file.take((limit as u64).saturating_add(1)).read_to_end(&mut body))
        .map_err(|error| Failure::usage(format!("cannot read {}: {error}", path.display())))?;
    if body.len() > limit { Err(too_large()) } else { Ok(body.into()) }
}

fn header(line: &str) -> Result<(HeaderName, HeaderValue), Failure> {
    let parse = |(name, value): (&str, &str)| {
        Some((name.trim().parse::<HeaderName>().ok()?, value.trim().parse().ok()?))
    };
    let header = line.split_once(':').and_then(parse);
    let (name, value) = header.ok_or_else(|| Failure::usage("--header takes 'Name: value'"))?;
    if UNSTORED_HEADERS.contains(&name.as_str()) {
        return Err(Failure::usage(format!("this command does not store the header {name}")));
    }
    Ok((name, value))
}
