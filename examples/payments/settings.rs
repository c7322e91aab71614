//! What the environment can set.

use std::env;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

pub struct Stores {
    pub database_url: String,
    pub redis_url: Option<String>,
}

impl Stores {
    pub fn from_env(default_file: &Path) -> Self {
        let default = |_| format!("sqlite:{}?mode=rwc", default_file.display());
        Self {
            database_url: env::var("DATABASE_URL").unwrap_or_else(default),
            redis_url: env::var("REDIS_URL").ok(),
        }
    }
}

pub struct Settings {
    /// On loopback. 0 picks a free one.
    pub port: u16,
    /// The one customer that can sign in.
    pub customer: i64,
    /// That customer's secret. Without it, the server makes one up and prints it.
    pub api_token: Option<String>,
    pub namespace: String,
    pub lease: Duration,
    pub grace: Duration,
    pub sweep_every: Duration,
    /// A payment whose client has left is finished up to this age, and refunded after it.
    pub finish_within: Duration,
}

impl Settings {
    pub fn from_env() -> Result<Self, String> {
        let time = |name, default| number(name, default).map(Duration::from_millis);
        Ok(Self {
            port: number("PORT", 3000)?,
            customer: number("CUSTOMER", 1)?,
            api_token: env::var("API_TOKEN").ok(),
            namespace: env::var("NAMESPACE").unwrap_or_else(|_| "payments".into()),
            lease: time("LEASE_MS", 30_000)?,
            grace: time("GRACE_MS", 30_000)?,
            sweep_every: time("SWEEP_MS", 60_000)?,
            finish_within: time("FINISH_WITHIN_MS", 3_600_000)?,
        })
    }
}

fn number<T: FromStr>(name: &str, default: T) -> Result<T, String> {
    let Ok(text) = env::var(name) else { return Ok(default) };
    text.parse().map_err(|_| format!("{name} must be a whole number in range, not {text:?}"))
}
