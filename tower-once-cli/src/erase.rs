//! `erase`: dropping a stored response.

use tower_once::{EraseError, RecordState};

use crate::arguments::Erasing;
use crate::change::{self, Change, Effect};
use crate::failure::{Failure, Status};
use crate::records::{Opened, Records};
use crate::text::{Report, counted, span};

pub async fn run(records: &Records, &Erasing { id, yes }: &Erasing) -> Result<(), Failure> {
    let Opened { inspection, layer, .. } = change::read(records, id).await?;
    if matches!(inspection.state, RecordState::Pending | RecordState::InDoubt) {
        return Err(unsettled(inspection.state));
    }
    let change = Change { action: "erase", record_id: id, step: None, status: None, doubt: None };
    let is_erased = match inspection.response() {
        None => false,
        Some(response) => {
            let mut plan = Report::default();
            plan.field("Record", id);
            plan.field("Status", response.status());
            plan.field("Body", counted(response.body().len(), "byte"));
            plan.paragraph(format_args!(
                "This drops the stored response or job's value. The record stays for another {}, \
                 so the submit does not run again, and its retries are refused as `duplicate`.",
                span(inspection.time_left)
            ));
            change::confirm(plan, yes)?;
            layer.erase(&id).await.map_err(|error| match error {
                EraseError::Store(error) => change.store_failed(&error),
                EraseError::Unsettled(state) => unsettled(state),
                error => Failure::refused(error.to_string()),
            })?
        }
    };
    change.log(if is_erased { Effect::Changed } else { Effect::Unchanged })?;
    change::announce(if is_erased { "Erased." } else { "The record has no response to erase." });
    Ok(())
}

fn unsettled(state: RecordState) -> Failure {
    match state {
        RecordState::Pending => {
            Failure::new(Status::LookAgain, "the submit is running: erase it once it has ended")
        }
        _ => Failure::refused("the submit is in doubt: resolve it first, and then erase it"),
    }
}
