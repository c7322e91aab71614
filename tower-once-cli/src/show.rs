//! `show`: what happened to one submit, and what to do next.

use std::io;
use std::time::SystemTime;

use serde_json::value::RawValue;
use tower_once::{Doubt, DoubtCause, Inspection, RecordState};

use crate::arguments::Showing;
use crate::failure::Failure;
use crate::lookup::Lookup;
use crate::records::{Records, UNREADABLE};
use crate::steps::{self, ListedStep};
use crate::text::{Report, counted, from_bytes, moment, shell_word, span};

pub async fn run(records: &Records, showing: &Showing) -> Result<(), Failure> {
    let lookup = Lookup::new(records, showing)?;
    let inspection = records.read(lookup.id).await?.inspection;
    let mut report = Report::default();
    report.field("Record", lookup.id);
    match (&inspection.doubt, inspection.state) {
        (Some(doubt), _) if doubt.cause() == DoubtCause::Unreadable => {
            report.field("State", "unreadable");
            report.field("Expires", format_args!("in {}", span(inspection.time_left)));
            report.paragraph(format_args!(
                "This command cannot read the record, which may be done or in doubt. To fix that, \
                 {UNREADABLE}."
            ));
        }
        (Some(doubt), _) => {
            describe_doubt(&mut report, doubt);
            list_steps(&mut report, doubt, &steps::of(doubt)?, showing.reveal);
            report.paragraph(outlook(doubt));
            advise(&mut report, doubt);
            if records.has_store_options {
                report.paragraph("Give `resolve` the same store options that you gave `show`.");
            }
        }
        (None, RecordState::Done) => describe_done(&mut report, &inspection, showing),
        (None, RecordState::Pending) => {
            report.field("State", "running");
            report.paragraph(
                "A run holds this record, so there is nothing to settle yet. If its process has \
                 died, that shows once its lease has lapsed, which takes 30 seconds by default. \
                 Look again then.",
            );
        }
        (None, RecordState::Free) => {
            report.field("State", "free");
            report.paragraph(
                "The submit has had no effect, or this is a form token that has not been used. \
                 There is nothing to settle, and the next retry will run.",
            );
        }
        (None, _) => return Err(lookup.not_found()),
    }
    Ok(report.write_to(io::stdout())?)
}

fn describe_done(report: &mut Report, inspection: &Inspection, showing: &Showing) {
    let (response, is_job) = (inspection.response(), showing.job.is_some());
    report.field("State", "done");
    if let Some(status) = inspection.status.filter(|_| !is_job) {
        report.field("Status", status);
    }
    let stored = match &response {
        Some(response) if showing.reveal => counted(response.body().len(), "byte"),
        Some(response) => format!("{}; --reveal shows it", counted(response.body().len(), "byte")),
        None => "not stored, or erased".to_owned(),
    };
    report.field(if is_job { "Value" } else { "Body" }, stored);
    report.field("Expires", format_args!("in {}", span(inspection.time_left)));
    report.paragraph(
        "The submit has finished, and there is nothing to settle. It will not run again before \
         its record expires.",
    );
    let Some(response) = response.filter(|_| showing.reveal) else { return };
    if !response.headers().is_empty() {
        report.line("");
    }
    for (name, value) in response.headers() {
        report.line(format_args!("| {name}: {}", from_bytes(value.as_bytes())));
    }
    report.line("");
    // The margin keeps a body from passing for the command's own words.
    for line in from_bytes(response.body()).lines() {
        report.line(format_args!("| {line}"));
    }
}

fn describe_doubt(report: &mut Report, doubt: &Doubt) {
    report.field("State", "in doubt: it may have taken effect");
    let cause = match doubt.cause() {
        DoubtCause::LeaseLapsed => "its process crashed, froze or was cut off from the store",
        DoubtCause::Unfinished => "its run ended before its steps were finished",
        _ => "its run ended with an unknown outcome, such as a 500 or a panic",
    };
    report.field("Cause", cause);
    report.submit(doubt);
    if let Some(start) = doubt.started_at() {
        let age = span(start.elapsed().unwrap_or_default());
        report.field("Started", format_args!("{}, {age} ago", moment(start)));
    }
    let grace = match doubt.grace_left() {
        None => "not recorded".to_owned(),
        Some(left) if left.is_zero() => "has ended".to_owned(),
        Some(left) => format!("ends in {}, at {}", span(left), moment(SystemTime::now() + left)),
    };
    report.field("Grace", grace);
    let time_left = span(doubt.time_left());
    report.field("Expires", format_args!("in {time_left}, and then a retry would run again"));
    if let Some(id) = doubt.downstream_id() {
        report.field("Downstream id", id);
    }
    report.field("Revision", doubt.revision());
}

fn list_steps(report: &mut Report, doubt: &Doubt, steps: &[ListedStep], reveal: bool) {
    let widths = steps.iter().map(|step| step.name.chars().count());
    let Some(width) = widths.max().map(|width| width.clamp(4, 40)) else { return };
    report.line("");
    report.line(format_args!("{:width$}  {:8}  DOWNSTREAM ID", "STEP", "STATE"));
    for ListedStep { name, state, downstream_id } in steps {
        report.line(format_args!("{name:width$}  {state:8}  {downstream_id}"));
        match doubt.steps().get::<Box<RawValue>>(name) {
            Ok(Some(value)) if reveal => report.line(format_args!("  value: {value}")),
            Ok(_) => {}
            Err(_) => report.line("  Its value could not be stored."),
        }
    }
}

/// Whether the doubt can settle itself.
fn outlook(doubt: &Doubt) -> String {
    let mut outlook = match doubt.reconciler() {
        Some(name) => format!(
            "The reconciler \"{name}\" gets this doubt from a retry or a sweep. If the doubt stays \
             long after its grace, check the service's log and that the service runs `sweep_every`."
        ),
        None if doubt.namespace().is_none() => {
            "No reconciler will get this doubt, because its record does not say what it was.".into()
        }
        None if doubt.is_keyless() => {
            "No reconciler will get this doubt, because the request had no idempotency key.".into()
        }
        None => "No reconciler will get this doubt, because none was set when it ran.".into(),
    };
    if doubt.is_resumable() && doubt.steps().open().is_some() {
        outlook += " A retry gets past the open step only if that step has a check, is repeatable \
                    or is a transaction.";
    }
    outlook
}

fn advise(report: &mut Report, doubt: &Doubt) {
    let offer = |report: &mut Report, case: &str, finding: &str| {
        report.paragraph(case);
        report.line(format_args!("  tower-once resolve {} \\", doubt.record_id()));
        report.line(format_args!("    --revision {} {finding}", doubt.revision()));
    };
    let done =
        if doubt.is_job() { "--done --value JSON" } else { "--done --status CODE --body FILE" };
    let next = match doubt.grace_left().filter(|left| !left.is_zero()) {
        Some(left) => format!("Next, wait {}, because the effect can still land. Then", span(left)),
        None => "Next,".to_owned(),
    };
    let steps = doubt.steps();
    let has_no_value = |name: &String| steps.get::<Box<RawValue>>(name).is_err();
    if let Some(step) = steps.open() {
        report.paragraph(format_args!(
            "{next} find out whether the step \"{step}\" took effect. Search for {} at the service \
             that the step calls.",
            steps.downstream_id(&step)
        ));
        let finding = format!("--step-done {} JSON", shell_word(&step));
        offer(report, "If it did, give the value that the step would have returned:", &finding);
        offer(report, "If it did not:", "--no-effect");
    } else if let Some(step) = steps.finished().into_iter().find(has_no_value) {
        let case = format!(
            "The step \"{step}\" took effect, but no retry can go on without its value. Next, give \
             the value that it returned:"
        );
        offer(report, &case, &format!("--step-done {} JSON", shell_word(&step)));
        offer(report, "If you finish the work by hand instead:", done);
    } else if !steps.finished().is_empty() {
        report.paragraph(
            "Every step that began has finished. Next, have the submit sent again with the same \
             key, which runs the remaining steps.",
        );
        offer(report, "If you finish the work by hand instead:", done);
    } else if doubt.is_resumable() {
        report
            .paragraph("No step is recorded. A retry with the same key starts at the first step.");
        offer(report, "If the submit had no effect outside its steps:", "--no-effect");
        offer(report, "If you finish the work by hand instead:", done);
    } else {
        let hint = match doubt.downstream_id() {
            Some(_) => " If the handler passes the downstream id on, search for that id.",
            None => "",
        };
        report.paragraph(format_args!("{next} find out whether the submit took effect.{hint}"));
        offer(report, "If it did, give the answer that retries should get:", done);
        if doubt.namespace().is_none() {
            offer(report, "If it did, and it was a job:", "--done --value JSON");
        }
        offer(report, "If it did not:", "--no-effect");
    }
}
