//! A doubt's steps in their order. `Steps` names one open step, but a deploy can leave several.

use serde::Deserialize;
use tower_once::Doubt;

use crate::failure::Failure;

#[derive(Deserialize)]
struct SerializedDoubt {
    steps: Vec<ListedStep>,
}

#[derive(Deserialize)]
pub struct ListedStep {
    pub name: String,
    pub state: String,
    pub downstream_id: String,
}

pub fn of(doubt: &Doubt) -> Result<Vec<ListedStep>, Failure> {
    let read = serde_json::to_value(doubt).and_then(serde_json::from_value::<SerializedDoubt>);
    read.map(|doubt| doubt.steps).map_err(|error| Failure::failed("cannot list the steps", &error))
}
