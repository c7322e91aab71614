//! Which server is the primary, from all that the Sentinels have said.

use std::time::{Duration, Instant};

use super::report::Report;
use crate::store::redis::endpoint::Address;

/// How long one failover can keep calls from the primary. A stuck one lasts for minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How long every Sentinel must stay below the highest epoch before they count as rebuilt.
const REBUILT_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Belief {
    /// The last word of each Sentinel.
    words: Vec<Option<Word>>,
    /// The report with the highest epoch so far. One address can lead to several Sentinels, or to
    /// one that restarts from an old file, so its last word is not enough.
    highest: Option<Report>,
    rebuilt_since: Option<Instant>,
    /// Whether the primary of that report is out of reach, or a replica.
    pub(super) is_primary_down: bool,
}

#[derive(Clone)]
struct Word {
    report: Report,
    leaving_since: Option<Instant>,
}

impl Belief {
    pub(super) fn new(sentinels: usize) -> Self {
        let words = vec![None; sentinels];
        Self { words, highest: None, rebuilt_since: None, is_primary_down: false }
    }

    pub(super) fn hear(&mut self, place: usize, report: Report, now: Instant) {
        let earlier = self.words[place].take().and_then(|word| word.leaving_since);
        let leaving_since = report.is_leaving.then(|| earlier.unwrap_or(now));
        self.words[place] = Some(Word { report, leaving_since });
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
    use super::*;

    /// Hears one Sentinel name a port at each second, and gives the port believed after each.
    fn believed(steps: &[(u64, u64, u16, bool)]) -> Vec<u16> {
        let (mut belief, start) = (Belief::new(1), Instant::now());
        let step = |&(second, epoch, port, is_primary_down)| {
            let (now, primary) =
                (start + Duration::from_secs(second), Address::Tcp("a".into(), port));
            belief.is_primary_down = is_primary_down;
            belief.hear(0, Report { epoch, primary, is_leaving: false }, now);
            match belief.verdict(now) {
                Some((Address::Tcp(_, port), _)) => port,
                other => panic!("{other:?}"),
            }
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn a_lower_epoch_never_draws_calls_from_a_working_primary() {
        let steps = [(0, 5, 2, false), (1, 4, 1, false), (9999, 4, 1, false), (9999, 6, 3, false)];
        assert_eq!(believed(&steps), [2, 2, 2, 3]);
    }

    #[test]
    fn rebuilt_sentinels_are_believed_after_an_unbroken_wait() {
        let agreeing = [(0, 5, 2, false), (1, 0, 2, false), (11, 0, 2, false), (12, 1, 3, false)];
        assert_eq!(believed(&agreeing), [2, 2, 2, 3]);
        let moved = [(0, 5, 2, false), (1, 0, 3, true), (10, 0, 3, true), (11, 0, 3, true)];
        assert_eq!(believed(&moved), [2, 2, 2, 3]);
        let broken = [(0, 5, 2, true), (1, 4, 1, true), (9, 5, 2, true), (12, 4, 1, true)];
        assert_eq!(believed(&broken), [2, 2, 2, 2]);
    }
}
