//! How each kind of setting is written in a file.

use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error};

use crate::engine::FOREVER;
use crate::{Identity, OnDoubt, OnDuplicate, OnStoreError, Payload};

/// Reads a type that is not `Deserialize` itself, or not in this form.
#[derive(Clone, Debug)]
pub(super) struct Text<T>(pub(super) T);

impl<'de> Deserialize<'de> for Text<Duration> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let explain = |cause: String| {
            Error::custom(format_args!("write a duration such as \"30s\" or \"24h\" ({cause})"))
        };
        let text = String::deserialize(deserializer)
            .map_err(|error| explain(error.to_string().trim_end().to_owned()))?;
        if text == "forever" {
            return Ok(Self(FOREVER));
        }
        humantime::parse_duration(&text).map(Self).map_err(|error| explain(error.to_string()))
    }
}

macro_rules! choices {
    ($($type:ident { $($name:literal => $variant:ident),+ })+) => {$(
        impl<'de> Deserialize<'de> for Text<$type> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                match String::deserialize(deserializer)?.as_str() {
                    $($name => Ok(Self($type::$variant)),)+
                    other => Err(Error::unknown_variant(other, &[$($name),+])),
                }
            }
        }
    )+};
}

choices! {
    Identity {
        "key_or_content" => KeyOrContent,
        "key" => Key,
        "key_if_present" => KeyIfPresent,
        "content" => Content,
        "token" => Token
    }
    Payload { "canonical" => Canonical, "bytes" => Bytes, "ignore" => Ignore }
    OnDuplicate { "replay" => Replay, "reject" => Reject }
    OnDoubt { "refuse" => Refuse, "rerun" => Rerun }
    OnStoreError { "refuse" => Refuse, "bypass" => Bypass }
}
