//! What one Sentinel says about the primary.

use std::collections::HashMap;

use redis::Value;

use crate::store::StoreError;
use crate::store::redis::endpoint::Address;
use crate::store::redis::failure::{refused, refused_by};
use crate::store::redis::link::Link;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Report {
    /// Grows with every failover, so it tells which of two Sentinels is out of date.
    pub(super) epoch: u64,
    pub(super) primary: Address,
    /// Whether the Sentinel has begun a failover, and has no successor to name yet.
    pub(super) is_leaving: bool,
}

impl Report {
    pub(super) async fn ask(sentinel: &Link, name: &str) -> Result<Self, StoreError> {
        let report = query(sentinel, "MASTER", name, Self::parse).await?;
        if !report.is_leaving {
            return Ok(report);
        }
        // The record keeps the old address until every replica has moved. This answer does not.
        let primary = query(sentinel, "GET-MASTER-ADDR-BY-NAME", name, address).await?;
        if primary == report.primary {
            return Ok(report);
        }
        // The first epoch can date from before the promotion.
        let Self { epoch, .. } = query(sentinel, "MASTER", name, Self::parse).await?;
        Ok(Self { epoch, primary, is_leaving: false })
    }

    /// Reads a reply to `SENTINEL MASTER`.
    pub(super) fn parse(reply: Value) -> Option<Self> {
        let fields: HashMap<String, String> = redis::from_redis_value(reply).ok()?;
        Some(Self {
            epoch: fields.get("config-epoch")?.parse().ok()?,
            primary: Address::Tcp(fields.get("ip")?.clone(), fields.get("port")?.parse().ok()?),
            is_leaving: fields.get("flags")?.split(',').any(|flag| flag == "failover_in_progress"),
        })
    }
}

/// Reads a reply to `SENTINEL GET-MASTER-ADDR-BY-NAME`.
pub(super) fn address(reply: Value) -> Option<Address> {
    let (host, port): (String, String) = redis::from_redis_value(reply).ok()?;
    Some(Address::Tcp(host, port.parse().ok()?))
}

async fn query<T>(
    sentinel: &Link,
    question: &str,
    name: &str,
    parse: fn(Value) -> Option<T>,
) -> Result<T, StoreError> {
    let server = sentinel.endpoint();
    match sentinel.send(redis::cmd("SENTINEL").arg(question).arg(name)).await? {
        Value::ServerError(error) => {
            Err(refused_by(format!("{server} does not name the primary: {error}"), error))
        }
        reply => parse(reply).ok_or_else(|| {
            refused(format!("the Sentinel at {server} sent a reply of an unexpected form"))
        }),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::store::redis::replies::{any_reply, damaged, fuzz, text};

    fn record(epoch: u64, host: &str, port: u32, flags: &[&str]) -> Vec<(Value, Value)> {
        let (epoch, port, flags) = (epoch.to_string(), port.to_string(), flags.join(","));
        let fields = [("name", "ip"), ("ip", host), ("port", &port), ("flags", &flags)];
        let fields = fields.into_iter().chain([("config-epoch", epoch.as_str())]);
        fields.map(|(name, value)| (text(name), text(value))).collect()
    }

    fn flat(fields: Vec<(Value, Value)>) -> Value {
        Value::Array(fields.into_iter().flat_map(<[Value; 2]>::from).collect())
    }

    #[test]
    fn fuzz_a_record_reads_as_it_was_sent_in_any_order_and_either_protocol() {
        let flags = vec!["master", "s_down", "failover_in_progress", "force_failover"];
        let flags = prop::sample::subsequence(flags, 0..=4);
        let cases = (any::<u64>(), "\\PC{1,20}", 0..80_000_u32, flags, 0..5_usize);
        fuzz(cases, |(epoch, host, port, flags, turn)| {
            let mut fields = record(epoch, &host, port, &flags);
            fields.rotate_left(turn);
            let primary = u16::try_from(port).ok().map(|port| Address::Tcp(host.clone(), port));
            let pair = Value::Array(vec![text(&host), text(&port.to_string())]);
            assert_eq!(address(pair), primary);
            let is_leaving = flags.contains(&"failover_in_progress");
            let expected = primary.map(|primary| Report { epoch, primary, is_leaving });
            assert_eq!(Report::parse(flat(fields.clone())), expected);
            assert_eq!(Report::parse(Value::Map(fields)), expected);
        });
    }

    #[test]
    fn fuzz_a_damaged_record_names_no_primary_or_is_wrong_in_one_field_at_most() {
        fuzz(damaged(flat(record(7, "a", 1, &["master"]))), |reply| {
            if let Some(Report { epoch, primary: Address::Tcp(host, port), is_leaving }) =
                Report::parse(reply)
            {
                let wrong = [epoch != 7, host != "a", port != 1, is_leaving];
                assert!(wrong.into_iter().filter(|&is_wrong| is_wrong).count() <= 1);
            }
        });
        fuzz(any_reply(), |reply| {
            let is_list = reply.as_sequence().is_some() || matches!(reply, Value::Map(_));
            assert!(is_list || address(reply.clone()).is_none());
            assert_eq!(Report::parse(reply), None);
        });
    }
}
