//! Settings from a config file or the environment.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::engine::FOREVER;
use crate::{
    Identity, JobsBuilder, LockBuilder, OnDoubt, OnDuplicate, OnStoreError, OnceBuilder, Payload,
};

/// Settings for [`OnceBuilder::config`], which serde reads from any format.
///
/// Each has the name of its builder method, and each may be left out. A duration is text such
/// as `"500ms"`, `"1h 30m"` or `"forever"`, a size is a number of bytes, and a choice is in
/// snake case. Numbers and booleans may be text too, as environment variables give them.
/// `skip_path` and `compare_header` are lists, which add to those in the code.
///
/// An unknown or bad setting is an error that names it. `transactional`, `resumable` and `protocol`
/// cannot be set here, because they depend on how the handler is written.
///
/// ```
/// use tower_once::{OnceConfig, OnceLayer, Scope, store::MemoryStore};
///
/// let config: OnceConfig = toml::from_str(
///     r#"
///     identity = "key_if_present"
///     retention = "72h"
///     max_request_body = 65536
///     skip_path = ["/login"]
///     "#,
/// )?;
/// let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).config(config).build()?;
/// # Ok::<(), tower_once::BoxError>(())
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct OnceConfig(#[serde(deserialize_with = "naming_the_setting")] OnceTable);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of settings")]
struct OnceTable {
    namespace: Option<String>,
    lease: Option<Text<Duration>>,
    max_run: Option<Text<Duration>>,
    store_timeout: Option<Text<Duration>>,
    max_waiters: Option<Text<usize>>,
    max_detached: Option<Text<usize>>,
    identity: Option<Text<Identity>>,
    key_header: Option<String>,
    payload: Option<Text<Payload>>,
    compare_header: Vec<String>,
    any_host: Option<Text<bool>>,
    skip_path: Vec<String>,
    retention: Option<Text<Duration>>,
    window: Option<Text<Duration>>,
    token_lifetime: Option<Text<Duration>>,
    wait: Option<Text<Duration>>,
    on_duplicate: Option<Text<OnDuplicate>>,
    on_doubt: Option<Text<OnDoubt>>,
    on_store_error: Option<Text<OnStoreError>>,
    final_refusals: Option<Vec<Text<u16>>>,
    max_request_body: Option<Text<usize>>,
    max_response_body: Option<Text<usize>>,
    max_buffered_bodies: Option<Text<usize>>,
    max_stream_pause: Option<Text<Duration>>,
    replay_set_cookie: Option<Text<bool>>,
    grace: Option<Text<Duration>>,
    lookup_timeout: Option<Text<Duration>>,
    doubt_retention: Option<Text<Duration>>,
    max_steps: Option<Text<usize>>,
    max_step_values: Option<Text<usize>>,
}

/// Settings for [`LockBuilder::config`], written as those of [`OnceConfig`] are.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct LockConfig(#[serde(deserialize_with = "naming_the_setting")] LockTable);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of settings")]
struct LockTable {
    namespace: Option<String>,
    lease: Option<Text<Duration>>,
    max_run: Option<Text<Duration>>,
    store_timeout: Option<Text<Duration>>,
    max_waiters: Option<Text<usize>>,
    max_detached: Option<Text<usize>>,
    name: Option<String>,
    by_user_id: Option<Text<bool>>,
    wait: Option<Text<Duration>>,
    cooldown: Option<Text<Duration>>,
    skip_path: Vec<String>,
}

/// Settings for [`JobsBuilder::config`], written as those of [`OnceConfig`] are.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct JobsConfig(#[serde(deserialize_with = "naming_the_setting")] JobsTable);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of settings")]
struct JobsTable {
    namespace: Option<String>,
    lease: Option<Text<Duration>>,
    max_run: Option<Text<Duration>>,
    store_timeout: Option<Text<Duration>>,
    max_waiters: Option<Text<usize>>,
    max_detached: Option<Text<usize>>,
    retention: Option<Text<Duration>>,
    wait: Option<Text<Duration>>,
    on_doubt: Option<Text<OnDoubt>>,
    max_value: Option<Text<usize>>,
    grace: Option<Text<Duration>>,
    lookup_timeout: Option<Text<Duration>>,
    doubt_retention: Option<Text<Duration>>,
    max_steps: Option<Text<usize>>,
    max_step_values: Option<Text<usize>>,
}

/// Calls the builder's method of each setting that the table has, and of the six that all have.
macro_rules! apply {
    ($builder:ident, $table:ident: $($setting:ident)+) => {
        $builder = $table.namespace.iter().fold($builder, |builder, name| builder.namespace(name));
        apply!(@each $builder, $table: lease max_run store_timeout max_waiters max_detached $($setting)+);
    };
    (@each $builder:ident, $table:ident: $($setting:ident)+) => {$(
        if let Some(Text(value)) = $table.$setting {
            $builder = $builder.$setting(value);
        }
    )+};
}

impl<S> OnceBuilder<S> {
    /// Applies the settings that `config` has, as if their methods were called here. The others
    /// stay as they are, and [`build`](Self::build) checks the ranges.
    pub fn config(self, config: OnceConfig) -> Self {
        let (mut builder, table) = (self, config.0);
        apply!(builder, table: identity payload retention window token_lifetime wait on_duplicate
            on_doubt on_store_error max_request_body max_response_body max_buffered_bodies
            max_stream_pause replay_set_cookie grace lookup_timeout doubt_retention max_steps
            max_step_values);
        if let Some(statuses) = table.final_refusals {
            builder = builder.final_refusals(statuses.into_iter().map(|Text(status)| status));
        }
        if let Some(Text(true)) = table.any_host {
            builder = builder.any_host();
        }
        builder = table.key_header.into_iter().fold(builder, Self::key_header);
        builder = table.compare_header.into_iter().fold(builder, Self::compare_header);
        table.skip_path.iter().fold(builder, |builder, path| builder.skip_path(path))
    }
}

impl LockBuilder {
    /// Applies the settings that `config` has, as if their methods were called here. The others
    /// stay as they are, and [`build`](Self::build) checks the ranges.
    pub fn config(self, config: LockConfig) -> Self {
        let (mut builder, table) = (self, config.0);
        apply!(builder, table: wait cooldown);
        if let Some(Text(true)) = table.by_user_id {
            builder = builder.by_user_id();
        }
        builder = table.name.iter().fold(builder, |builder, name| builder.name(name));
        table.skip_path.iter().fold(builder, |builder, path| builder.skip_path(path))
    }
}

impl JobsBuilder {
    /// Applies the settings that `config` has, as if their methods were called here. The others
    /// stay as they are, and [`build`](Self::build) checks the ranges.
    pub fn config(self, config: JobsConfig) -> Self {
        let (mut builder, table) = (self, config.0);
        apply!(builder, table: retention wait on_doubt max_value grace lookup_timeout
            doubt_retention max_steps max_step_values);
        builder
    }
}

/// Serde's error for a bad value does not say whose value it is.
fn naming_the_setting<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    serde_path_to_error::deserialize(deserializer).map_err(|error| {
        Error::custom(format_args!("`{}`: {}", error.path().clone(), error.into_inner()))
    })
}

/// A setting that can be written as text.
#[derive(Clone, Debug)]
struct Text<T>(T);

/// A number or a boolean, as itself or as text.
fn scalar<'de, D: Deserializer<'de>, T>(deserializer: D) -> Result<T, D::Error>
where
    T: Deserialize<'de> + FromStr<Err: Display>,
{
    match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text.trim().parse().map_err(Error::custom),
        value => T::deserialize(value).map_err(Error::custom),
    }
}

macro_rules! scalars {
    ($($type:ty),+) => {$(
        impl<'de> Deserialize<'de> for Text<$type> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                scalar(deserializer).map(Self)
            }
        }
    )+};
}

scalars!(usize, u16, bool);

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
