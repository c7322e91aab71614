//! What one Sentinel says about the primary.

use std::collections::HashMap;

use redis::{FromRedisValue, Value};

use crate::store::StoreError;
use crate::store::redis::endpoint::Address;
use crate::store::redis::failure::{refused, refused_by};
use crate::store::redis::link::Link;

pub(super) struct Report {
    /// Grows with every failover, so it tells which of two Sentinels is out of date.
    pub(super) epoch: u64,
    pub(super) primary: Address,
    /// Whether the Sentinel has begun a failover, and has no successor to name yet.
    pub(super) is_leaving: bool,
}

impl Report {
    pub(super) async fn ask(sentinel: &Link, name: &str) -> Result<Self, StoreError> {
        let report = Self::of_record(sentinel, name).await?;
        if !report.is_leaving {
            return Ok(report);
        }
        // The record keeps the old address until every replica has moved. This answer does not.
        let (host, port) = query(sentinel, "GET-MASTER-ADDR-BY-NAME", name).await?;
        let primary = Address::Tcp(host, port);
        if primary == report.primary {
            return Ok(report);
        }
        // The first epoch can date from before the promotion.
        let Self { epoch, .. } = Self::of_record(sentinel, name).await?;
        Ok(Self { epoch, primary, is_leaving: false })
    }

    async fn of_record(sentinel: &Link, name: &str) -> Result<Self, StoreError> {
        let fields: HashMap<String, String> = query(sentinel, "MASTER", name).await?;
        Self::from_fields(&fields).ok_or_else(|| unreadable(sentinel))
    }

    fn from_fields(fields: &HashMap<String, String>) -> Option<Self> {
        Some(Self {
            epoch: fields.get("config-epoch")?.parse().ok()?,
            primary: Address::Tcp(fields.get("ip")?.clone(), fields.get("port")?.parse().ok()?),
            is_leaving: fields.get("flags")?.split(',').any(|flag| flag == "failover_in_progress"),
        })
    }
}

async fn query<T: FromRedisValue>(
    sentinel: &Link,
    question: &str,
    name: &str,
) -> Result<T, StoreError> {
    match sentinel.send(redis::cmd("SENTINEL").arg(question).arg(name)).await? {
        Value::ServerError(error) => {
            let server = sentinel.endpoint();
            Err(refused_by(format!("{server} does not name the primary: {error}"), error))
        }
        reply => redis::from_redis_value(reply).map_err(|_| unreadable(sentinel)),
    }
}

fn unreadable(sentinel: &Link) -> StoreError {
    refused(format!("the Sentinel at {} sent a reply of an unexpected form", sentinel.endpoint()))
}
