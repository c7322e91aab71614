//! What every change has in common: it is shown, confirmed and then written to the audit log.

use std::env;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::time::SystemTime;

use serde::Serialize;
use tower_once::store::{StoreError, StoreErrorKind};
use tower_once::{Doubt, RecordId, RecordState};

use crate::failure::Failure;
use crate::lookup::Lookup;
use crate::records::{Opened, Records, UNREADABLE};
use crate::text::{self, Report};

const MAX_ANSWER: u64 = 1024;

/// One change, as the audit log has it. It holds no body and no value.
#[derive(Serialize)]
pub struct Change<'a> {
    pub action: &'static str,
    pub record_id: RecordId,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubt: Option<&'a Doubt>,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    Changed,
    Unchanged,
    /// The store did not answer.
    Unknown,
}

#[derive(Serialize)]
struct AuditLine<'a> {
    time: String,
    operator: Option<String>,
    result: Effect,
    #[serde(flatten)]
    change: &'a Change<'a>,
}

impl Change<'_> {
    pub fn log(&self, result: Effect) -> Result<(), Failure> {
        let operator = ["SUDO_USER", "USER", "USERNAME"].iter().find_map(|it| env::var(it).ok());
        let time = text::moment(SystemTime::now());
        let line = AuditLine { time, operator, result, change: self };
        text::write_json_line(&mut io::stdout(), &line).map_err(|error| {
            Failure::failed("the change may have been made, but its audit line was lost", &error)
        })
    }

    pub fn store_failed(&self, error: &StoreError) -> Failure {
        if error.kind() != StoreErrorKind::Uncertain {
            return Failure::failed("nothing was changed", error);
        }
        let failure = Failure::failed("the change may have been made, so run `show`", error);
        self.log(Effect::Unknown).err().unwrap_or(failure)
    }
}

/// Reads a record that is to be changed. One that cannot be read may be done, so it is left alone.
pub async fn read(records: &Records, id: RecordId) -> Result<Opened, Failure> {
    let opened = records.read(id).await?;
    if opened.inspection.state == RecordState::Absent {
        return Err(Lookup::by_id(id).not_found());
    }
    if !opened.is_readable() {
        return Err(Failure::refused(format!("this command cannot read the record: {UNREADABLE}")));
    }
    Ok(opened)
}

/// Shows the plan on standard error, which leaves standard output to the audit line.
pub fn confirm(mut plan: Report, is_confirmed: bool) -> Result<(), Failure> {
    plan.line("");
    plan.write_to(io::stderr())?;
    if is_confirmed {
        return Ok(());
    }
    if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
        return Err(Failure::usage("nothing was changed: without a terminal, confirm with --yes"));
    }
    write!(io::stderr(), "This cannot be undone. Go ahead? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().lock().take(MAX_ANSWER).read_line(&mut answer)?;
    match &*answer.trim().to_ascii_lowercase() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::refused("nothing was changed, because you did not answer yes")),
    }
}

pub fn announce(news: &str) {
    // The change has been made, so the exit status must not say otherwise.
    let _ = writeln!(io::stderr(), "{news}");
}
