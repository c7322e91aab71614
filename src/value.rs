//! The value of a step or a job, as it is stored.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Gives the value as a later run will read it, and its JSON. The first run gets the same, so that
/// no run can see another value than the others.
pub(crate) fn store<T: Serialize + DeserializeOwned>(value: T) -> serde_json::Result<(T, Vec<u8>)> {
    let json = serde_json::to_vec(&value)?;
    Ok((read(&json)?, json))
}

pub(crate) fn read<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        // The parser's own message can quote the value, and this error may be logged.
        let (class, byte) = (error.classify(), error.column());
        serde::de::Error::custom(format_args!("{class:?} error at byte {byte}"))
    })
}
