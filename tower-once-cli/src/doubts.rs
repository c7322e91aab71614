//! `doubts`: the list of submits that may have taken effect.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, IsTerminal, Write};
use std::iter;
use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tower_once::{Doubt, DoubtCause, RecordId};

use crate::arguments::Listing;
use crate::failure::Failure;
use crate::records::{Records, UNREADABLE};
use crate::text::{self, Report, counted, span};

const HEADINGS: [&str; 7] = ["AGE", "CAUSE", "ROUTE", "KEY", "LABEL", "OPEN STEP", "TIME LEFT"];
/// The table has to be held in memory, to sort it and to line it up.
const MAX_ROWS: usize = 1000;
const MAX_CELL: usize = 40;
const PROGRESS_PAUSE: Duration = Duration::from_secs(1);

type Row = [String; HEADINGS.len()];

#[derive(Default)]
struct Tally {
    /// A scan can give a record twice.
    seen: HashSet<RecordId>,
    matching: usize,
    unreadable: usize,
    /// The oldest that match.
    rows: BTreeMap<(Option<SystemTime>, RecordId), Row>,
}

pub async fn run(records: &Records, listing: &Listing) -> Result<(), Failure> {
    let (mut doubts, mut tally) = (records.doubts()?, Tally::default());
    let mut progress = Progress { started: Instant::now(), width: 0 };
    let mut ticks = interval_at(progress.started + PROGRESS_PAUSE, PROGRESS_PAUSE);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let shows_progress = io::stderr().is_terminal();
    loop {
        let next = tokio::select! {
            next = doubts.try_next() => next,
            _ = ticks.tick(), if shows_progress => {
                progress.show(tally.matching);
                continue;
            }
        };
        let next = next.map_err(|error| Failure::failed("the list is not complete", &error));
        let Some(doubt) = next? else { break };
        if !tally.seen.insert(doubt.record_id()) {
            continue;
        }
        tally.unreadable += usize::from(doubt.cause() == DoubtCause::Unreadable);
        if !matches(listing, &doubt) {
            continue;
        }
        tally.matching += 1;
        if listing.json {
            progress.clear();
            text::write_json_line(&mut io::stdout(), &doubt)?;
        } else {
            tally.rows.insert((doubt.started_at(), doubt.record_id()), row(&doubt));
            if tally.rows.len() > MAX_ROWS {
                tally.rows.pop_last();
            }
        }
    }
    progress.clear();
    if !listing.json {
        table(&tally, &records.namespace).write_to(io::stdout())?;
    }
    if tally.unreadable > 0 {
        let mut warning = Report::default();
        warning.paragraph(format_args!(
            "Warning: {} cannot be read, and so cannot match --key, --path or --label. To fix \
             that, {UNREADABLE}.",
            counted(tally.unreadable, "record")
        ));
        warning.write_to(io::stderr())?;
    }
    Ok(())
}

fn matches(listing: &Listing, doubt: &Doubt) -> bool {
    // A key that is copied from a header can be in quotes, and a path from a log can have a query.
    let has_key = |key: &str| [Some(key), Some(key.trim_matches('"'))].contains(&doubt.key());
    let has_path = |path: &str| doubt.path() == path.split('?').next();
    let has_label = |part: &str| doubt.label().is_some_and(|label| label.contains(part));
    listing.key.as_deref().is_none_or(has_key)
        && listing.path.as_deref().is_none_or(has_path)
        && listing.label.as_deref().is_none_or(has_label)
}

fn row(doubt: &Doubt) -> Row {
    let cause = match doubt.cause() {
        DoubtCause::LeaseLapsed => "lease lapsed",
        DoubtCause::Unfinished => "unfinished",
        DoubtCause::Unreadable => "unreadable",
        _ => "unknown outcome",
    };
    let cells = [
        doubt.started_at().map(|start| span(start.elapsed().unwrap_or_default())),
        Some(cause.to_owned()),
        Some(text::route(doubt)),
        doubt.key().map(str::to_owned),
        doubt.label().map(str::to_owned),
        doubt.steps().open(),
        Some(span(doubt.time_left())),
    ];
    cells.map(|cell| {
        let cell = text::printable(cell.as_deref().unwrap_or("-"));
        match cell.chars().nth(MAX_CELL) {
            Some(_) => cell.chars().take(MAX_CELL - 3).chain("...".chars()).collect(),
            None => cell,
        }
    })
}

fn table(tally: &Tally, namespace: &str) -> Report {
    let (mut report, headings) = (Report::default(), HEADINGS.map(str::to_owned));
    let all = counted(tally.seen.len(), "doubt");
    if tally.seen.is_empty() {
        report.line(format_args!("There are no doubts in namespace \"{namespace}\"."));
        return report;
    }
    if tally.matching == 0 {
        report.line(format_args!("Nothing matches among the {all} in namespace \"{namespace}\"."));
        return report;
    }
    let width = |column: usize| {
        let cells = tally.rows.values().chain([&headings]).map(|row| row[column].chars().count());
        cells.max().unwrap_or_default()
    };
    let widths: [usize; HEADINGS.len()] = std::array::from_fn(width);
    let aligned = |row: &Row| {
        String::from_iter(iter::zip(row, widths).map(|(cell, width)| format!("{cell:width$}  ")))
    };
    report.line(aligned(&headings));
    for ((_, id), row) in &tally.rows {
        report.line(aligned(row));
        report.line(format_args!("  id {id}"));
    }
    let found = if tally.matching < tally.seen.len() {
        format!("{} of {all}", tally.matching)
    } else {
        all
    };
    let order = if tally.matching > MAX_ROWS {
        format!("These are the oldest {MAX_ROWS}, and --json lists them all")
    } else {
        "The oldest is first".to_owned()
    };
    report.paragraph(format_args!(
        "{found} in namespace \"{namespace}\". {order}. `tower-once show ID` says what to do next."
    ));
    report
}

/// One line on standard error that is written over, and removed at the end.
struct Progress {
    started: Instant,
    width: usize,
}

impl Progress {
    fn show(&mut self, found: usize) {
        let time = span(Duration::from_secs(self.started.elapsed().as_secs()));
        let line = format!("Reading the whole store: {time}, {} so far", counted(found, "doubt"));
        self.width = self.width.max(line.len());
        // The listing is worth finishing even if its progress cannot be shown.
        let _ = write!(io::stderr(), "\r{line:0$}", self.width);
    }

    fn clear(&mut self) {
        if self.width > 0 {
            let _ = write!(io::stderr(), "\r{}\r", " ".repeat(std::mem::take(&mut self.width)));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
