//! Settings from a config file.

mod table;
mod value;

use std::time::Duration;

use self::table::config;
use self::value::Text;
use crate::{
    Identity, JobsBuilder, LockBuilder, OnDoubt, OnDuplicate, OnStoreError, OnceBuilder, Payload,
};

config! {
    /// Settings for [`OnceBuilder::config`], which serde reads from any format.
    ///
    /// Each has the name of its builder method, and each may be left out. A duration is text such
    /// as `"500ms"`, `"1h 30m"` or `"forever"`, a size is a number of bytes, and a choice is in
    /// snake case. `skip_path` and `compare_header` are lists, which add to those in the code.
    ///
    /// An unknown or bad setting is an error that names it. `transactional` and `resumable` are not
    /// among them: they are promises about a handler's code, so only code can make them.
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
    OnceConfig for OnceBuilder<S> where S {
        identity: Text<Identity> => text,
        key_header: String => borrowed,
        payload: Text<Payload> => text,
        compare_header: Vec<String> => each,
        skip_path: Vec<String> => each,
        retention: Text<Duration> => text,
        window: Text<Duration> => text,
        token_lifetime: Text<Duration> => text,
        wait: Text<Duration> => text,
        on_duplicate: Text<OnDuplicate> => text,
        on_doubt: Text<OnDoubt> => text,
        on_store_error: Text<OnStoreError> => text,
        final_refusals: Vec<u16> => plain,
        max_request_body: usize => plain,
        max_response_body: usize => plain,
        max_buffered_bodies: usize => plain,
        max_stream_pause: Text<Duration> => text,
        replay_set_cookie: bool => plain,
        grace: Text<Duration> => text,
        doubt_retention: Text<Duration> => text,
        max_steps: usize => plain,
        max_step_values: usize => plain,
    }
}

config! {
    /// Settings for [`LockBuilder::config`], written as those of [`OnceConfig`] are.
    LockConfig for LockBuilder {
        name: String => borrowed,
        by_user_id: bool => flag,
        wait: Text<Duration> => text,
        cooldown: Text<Duration> => text,
        skip_path: Vec<String> => each,
    }
}

config! {
    /// Settings for [`JobsBuilder::config`], written as those of [`OnceConfig`] are.
    JobsConfig for JobsBuilder {
        retention: Text<Duration> => text,
        wait: Text<Duration> => text,
        on_doubt: Text<OnDoubt> => text,
        max_value: usize => plain,
        grace: Text<Duration> => text,
        doubt_retention: Text<Duration> => text,
        max_steps: usize => plain,
        max_step_values: usize => plain,
    }
}
