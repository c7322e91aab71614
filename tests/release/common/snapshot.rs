//! A file in `data/`: what the released code left in a store, and how it then answered each retry.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::instance::Doubts;
use super::place::{Kind, Place, Records};
use super::submit::Reply;

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub schema: Option<String>,
    pub records: Records,
    pub bookings: Vec<String>,
    /// As it listed them before any retry. The release that wrote format 1 could not list them.
    #[serde(default)]
    pub doubts: Doubts,
    /// By the case's name.
    pub retries: BTreeMap<String, Retry>,
}

#[derive(Serialize, Deserialize)]
pub struct Retry {
    pub token: Option<String>,
    pub reply: Reply,
}

impl Snapshot {
    pub fn file_name(kind: Kind) -> String {
        format!("{kind:?}.json").to_lowercase()
    }

    /// Each record gets the time that it had left.
    pub async fn restore(&self, place: &Place) {
        if let Some(schema) = &self.schema {
            place.run(schema).await;
        }
        for (name, record) in &self.records {
            place.insert(name, record).await;
        }
        for user in &self.bookings {
            place.run(&format!("INSERT INTO bookings VALUES ('{user}')")).await;
        }
    }
}
