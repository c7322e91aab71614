//! Reading a GraphQL response.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::reply::{Reply, present};

/// How async-graphql's messages begin when it refuses a request before running it.
///
/// It sends `"data": null` with them, which by the specification means that execution has begun.
/// That an error has no `path` is not enough to tell the two apart: an extension's timeout has none
/// either. A message that is missing here leaves a doubt, which is the safe mistake.
const BEFORE_EXECUTION: &[&str] = &[
    // A syntax error starts with its position.
    "--> ",
    "document contains multiple operations",
    "document does not contain an operation",
    "Directive \"",
    "Duplicate directive \"",
    "Field \"",
    "Fields \"",
    "Fragment \"",
    "Fragment cannot ",
    "Invalid default value for argument",
    "Invalid value for argument ",
    "Operation name required in request.",
    "PersistedQueryNotFound",
    "Query is nested too deep.",
    "Query is too complex.",
    "Schema is not configured for ",
    "The number of directives on the field ",
    "The recursion depth of the query ",
    "The Upload type is only allowed ",
    "There can only be one ",
    "Unknown argument \"",
    "Unknown directive \"",
    "Unknown field \"",
    "Unknown fragment: \"",
    "Unknown operation named \"",
    "Unknown type \"",
    "Variable \"",
];

/// The top-level fields of `data`, each with whether it has a value.
type RootFields = BTreeMap<String, Option<IgnoredAny>>;

#[derive(Deserialize)]
struct GraphQlResponse {
    #[serde(default, deserialize_with = "present")]
    data: Option<Option<RootFields>>,
    errors: Option<Vec<GraphQlError>>,
}

#[derive(Deserialize)]
struct GraphQlError {
    #[serde(default)]
    message: String,
    path: Option<IgnoredAny>,
}

pub(super) fn parse(body: &[u8]) -> Option<Reply> {
    Reply::of_json(body, judge)
}

fn judge(response: &GraphQlResponse) -> Reply {
    let errors = response.errors.as_deref().unwrap_or_default();
    match (&response.data, errors) {
        (Some(Some(_)), []) => Reply::Succeeded,
        (Some(Some(fields)), _) if fields.values().any(Option::is_some) => Reply::PartlyFailed,
        // Only a field that has run has a path.
        (None, [_, ..]) if errors.iter().all(|error| error.path.is_none()) => Reply::NotRun,
        (Some(None), [_, ..]) if errors.iter().all(GraphQlError::precedes_execution) => {
            Reply::NotRun
        }
        _ => Reply::Failed,
    }
}

impl GraphQlError {
    fn precedes_execution(&self) -> bool {
        let message = self.message.trim_ascii_start();
        let is_defined_twice = ["operation ", "fragment "]
            .iter()
            .any(|start| message.starts_with(start) && message.ends_with(" is defined twice"));
        self.path.is_none()
            && (is_defined_twice || BEFORE_EXECUTION.iter().any(|start| message.starts_with(start)))
    }
}
