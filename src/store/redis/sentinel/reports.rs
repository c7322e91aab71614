//! What each Sentinel says about the primary, and which of them to trust.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use redis::Value;

use crate::store::StoreError;
use crate::store::redis::endpoint::Address;
use crate::store::redis::failure::{refused, refused_by};
use crate::store::redis::link::Link;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct SentinelReport {
    /// Grows with every failover, so it tells which of two Sentinels is out of date.
    pub(super) epoch: u64,
    pub(super) primary: Address,
    /// Whether the Sentinel has begun a failover, and has no successor to name yet.
    pub(super) is_leaving: bool,
}

impl SentinelReport {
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
    let command = redis::cmd("SENTINEL").arg(question).arg(name).take();
    match sentinel.session().await?.send(&command).await? {
        Value::ServerError(error) => {
            Err(refused_by(format!("{server} does not name the primary: {error}"), error))
        }
        reply => parse(reply).ok_or_else(|| {
            refused(format!("the Sentinel at {server} sent a reply in an unexpected format"))
        }),
    }
}

/// How long one failover can keep calls from the primary. A stuck one lasts for minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How long every Sentinel must stay below the highest epoch before they count as rebuilt.
const REBUILT_AFTER: Duration = Duration::from_secs(10);

pub(super) struct PrimaryChoice {
    /// The last word of each Sentinel.
    words: Vec<Option<LastReport>>,
    /// The report with the highest epoch so far. One address can lead to several Sentinels, or to
    /// one that restarts from an old file, so its last word is not enough.
    highest: Option<SentinelReport>,
    rebuilt_since: Option<Instant>,
    /// Whether the primary of that report is out of reach, or a replica.
    pub(super) is_primary_down: bool,
}

#[derive(Clone)]
struct LastReport {
    report: SentinelReport,
    leaving_since: Option<Instant>,
}

impl PrimaryChoice {
    pub(super) fn new(sentinels: usize) -> Self {
        let words = vec![None; sentinels];
        Self { words, highest: None, rebuilt_since: None, is_primary_down: false }
    }

    pub(super) fn hear(&mut self, place: usize, report: SentinelReport, now: Instant) {
        let earlier = self.words[place].take().and_then(|word| word.leaving_since);
        let leaving_since = report.is_leaving.then(|| earlier.unwrap_or(now));
        self.words[place] = Some(LastReport { report, leaving_since });
    }

    /// The primary of the highest epoch, where a tie goes to the one in use, and the end of its pause.
    pub(super) fn verdict(&mut self, now: Instant) -> Option<(Address, Option<Instant>)> {
        let words = || self.words.iter().flatten();
        let in_use = self.highest.as_ref().map(|report| &report.primary);
        let reports = words().map(|word| &word.report);
        let latest =
            reports.max_by_key(|report| (report.epoch, Some(&report.primary) == in_use))?;
        if let Some(highest) = self.highest.as_ref().filter(|it| it.epoch > latest.epoch) {
            // Rebuilt Sentinels count from zero again, but never draw calls from a working primary.
            let may_be_rebuilt = latest.primary == highest.primary || self.is_primary_down;
            self.rebuilt_since = may_be_rebuilt.then(|| self.rebuilt_since.unwrap_or(now));
            if self.rebuilt_since.is_none_or(|since| now < since + REBUILT_AFTER) {
                return Some((highest.primary.clone(), None));
            }
        }
        let agreeing = words().filter(|word| word.report.epoch == latest.epoch);
        let leaving_since = agreeing.filter_map(|word| word.leaving_since).max();
        (self.highest, self.rebuilt_since) = (Some(latest.clone()), None);
        Some((latest.primary.clone(), leaving_since.map(|since| since + LONGEST_PAUSE)))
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
            let expected = primary.map(|primary| SentinelReport { epoch, primary, is_leaving });
            assert_eq!(SentinelReport::parse(flat(fields.clone())), expected);
            assert_eq!(SentinelReport::parse(Value::Map(fields)), expected);
        });
    }

    #[test]
    fn fuzz_a_damaged_record_names_no_primary_or_is_wrong_in_one_field_at_most() {
        fuzz(damaged(flat(record(7, "a", 1, &["master"]))), |reply| {
            if let Some(SentinelReport { epoch, primary: Address::Tcp(host, port), is_leaving }) =
                SentinelReport::parse(reply)
            {
                let wrong = [epoch != 7, host != "a", port != 1, is_leaving];
                assert!(wrong.into_iter().filter(|&is_wrong| is_wrong).count() <= 1);
            }
        });
        fuzz(any_reply(), |reply| {
            let is_list = reply.as_sequence().is_some() || matches!(reply, Value::Map(_));
            assert!(is_list || address(reply.clone()).is_none());
            assert_eq!(SentinelReport::parse(reply), None);
        });
    }

    /// Hears one Sentinel name a port at each second, and gives the port trusted after each.
    fn trusted(steps: &[(u64, u64, u16, bool)]) -> Vec<u16> {
        let (mut choice, start) = (PrimaryChoice::new(1), Instant::now());
        let step = |&(second, epoch, port, is_primary_down)| {
            let (now, primary) =
                (start + Duration::from_secs(second), Address::Tcp("a".into(), port));
            choice.is_primary_down = is_primary_down;
            choice.hear(0, SentinelReport { epoch, primary, is_leaving: false }, now);
            match choice.verdict(now) {
                Some((Address::Tcp(_, port), _)) => port,
                other => panic!("{other:?}"),
            }
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn a_lower_epoch_never_draws_calls_from_a_working_primary() {
        let steps = [(0, 5, 2, false), (1, 4, 1, false), (9999, 4, 1, false), (9999, 6, 3, false)];
        assert_eq!(trusted(&steps), [2, 2, 2, 3]);
    }

    #[test]
    fn rebuilt_sentinels_are_trusted_after_an_unbroken_wait() {
        let agreeing = [(0, 5, 2, false), (1, 0, 2, false), (11, 0, 2, false), (12, 1, 3, false)];
        assert_eq!(trusted(&agreeing), [2, 2, 2, 3]);
        let moved = [(0, 5, 2, false), (1, 0, 3, true), (10, 0, 3, true), (11, 0, 3, true)];
        assert_eq!(trusted(&moved), [2, 2, 2, 3]);
        let broken = [(0, 5, 2, true), (1, 4, 1, true), (9, 5, 2, true), (12, 4, 1, true)];
        assert_eq!(trusted(&broken), [2, 2, 2, 2]);
    }
}
