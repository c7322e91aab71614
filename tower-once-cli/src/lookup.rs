//! From what an operator knows about a submit to the id of its record.

use http::Method;
use tower_once::{Identity, RecordId, Rejection, RejectionKind};

use crate::arguments::Showing;
use crate::failure::{Failure, Status};
use crate::records::Records;
use crate::scope;

pub struct Lookup {
    pub id: RecordId,
    /// What was looked for, unless the id was given.
    pub subject: Option<String>,
}

impl Lookup {
    pub fn by_id(id: RecordId) -> Self {
        Self { id, subject: None }
    }

    pub fn new(records: &Records, showing: &Showing) -> Result<Self, Failure> {
        let (id, subject) = match showing {
            Showing { id: Some(id), .. } => return Ok(Self::by_id(*id)),
            Showing { job: Some(scope), key: Some(key), .. } => {
                let id = records.jobs(None)?.record_id(scope, key);
                (id, format!("the job with scope \"{scope}\" and key \"{key}\""))
            }
            Showing { token: Some(token), .. } => {
                let id = request_id(records, showing, Identity::Token, &Method::POST, "/", token)?;
                (id, format!("that form token {}", owner(showing)))
            }
            Showing { path: Some(path), key: Some(key), method, .. } => {
                let method = Method::try_from(&*method.to_ascii_uppercase())
                    .map_err(|_| Failure::usage("--method takes an HTTP method, such as POST"))?;
                if !path.starts_with('/') {
                    return Err(Failure::usage("--path takes a path that starts with /"));
                }
                let id = request_id(records, showing, Identity::Key, &method, path, key)?;
                (id, format!("{method} {path} with key \"{key}\" {}", owner(showing)))
            }
            _ => {
                return Err(Failure::usage(
                    "give a record's id; or --user, --path and --key; or --job and --key",
                ));
            }
        };
        Ok(Self { id, subject: Some(format!("{subject} in namespace \"{}\"", records.namespace)) })
    }

    pub fn not_found(&self) -> Failure {
        let message = match &self.subject {
            None => format!("this store has no record {}; it may have expired", self.id),
            Some(subject) => format!(
                "no record of {subject}; either it was never sent, its record has expired, or one \
                 of these details is wrong (`doubts --key` searches by the key alone)"
            ),
        };
        Failure::new(Status::NotFound, message)
    }
}

fn owner(showing: &Showing) -> String {
    let ids = Vec::from_iter(showing.user.iter().map(|id| format!("\"{id}\"")));
    match &ids[..] {
        [] => format!("(scope {})", showing.scope),
        ids => format!("from user {} (scope {})", ids.join(", "), showing.scope),
    }
}

fn request_id(
    records: &Records,
    showing: &Showing,
    identity: Identity,
    method: &Method,
    path: &str,
    key: &str,
) -> Result<RecordId, Failure> {
    let layer = records.layer_builder(scope::parse(&showing.scope)?).identity(identity).build()?;
    let user = Vec::from_iter(showing.user.iter().map(String::as_str));
    layer.record_id(&user, method, path, key).map_err(|rejection: Rejection| {
        Failure::usage(match rejection.kind() {
            RejectionKind::ScopeMissing => format!(
                "give one --user for each part of the scope \"{}\", up to the part that found the \
                 user; `shared` takes none, and a part that found nobody takes ''",
                showing.scope
            ),
            _ => "a key is 1 to 255 printable ASCII characters".to_owned(),
        })
    })
}
