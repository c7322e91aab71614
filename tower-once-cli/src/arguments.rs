//! The command line. The doc comments here are the text of `--help`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};
use tower_once::RecordId;

use crate::failure::{Failure, Status};

const ENVIRONMENT: &str = "\
Environment:
  TOWER_ONCE_STORE  The store's URL, or several with spaces between them. Use it for a URL that
                    has a password, since other users can see a command line.
  TOWER_ONCE_KEYS   The service's encryption keys, each as 64 hexadecimal digits, with commas
                    between them.

Exit status:
  0 success, 1 failure, 2 wrong usage, 3 no such record, 4 the change was refused,
  5 look again later, 6 the store is not safe to use";

/// Finds a submit, shows its record and settles a doubt.
#[derive(Parser)]
#[command(name = "tower-once", version, after_help = ENVIRONMENT, disable_help_subcommand = true)]
pub struct Arguments {
    #[command(flatten)]
    pub place: Place,
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Args)]
#[command(next_help_heading = "Store options")]
pub struct Place {
    /// A redis://, rediss://, unix://, postgres://, mysql:// or sqlite: URL. Repeat it for each
    /// cluster seed, Sentinel or server of a quorum
    #[arg(long, global = true, value_name = "URL")]
    pub store: Vec<String>,
    /// The service's namespace
    #[arg(long, global = true, value_name = "NAME", env = "TOWER_ONCE_NAMESPACE")]
    #[arg(default_value = "once", hide_env_values = true)]
    pub namespace: String,
    /// The SQL table, if it is not tower_once
    #[arg(long, global = true, value_name = "NAME", env = "TOWER_ONCE_TABLE")]
    #[arg(hide_env_values = true)]
    pub table: Option<String>,
    /// The URLs are nodes of a Redis Cluster
    #[arg(long, global = true)]
    pub cluster: bool,
    /// The URLs are Sentinels. Give the primary's name, or redis://user:password@NAME/database
    #[arg(long, global = true, value_name = "PRIMARY", env = "TOWER_ONCE_SENTINEL")]
    #[arg(hide_env_values = true)]
    pub sentinel: Option<String>,
    /// The URLs are the servers of a Redis quorum. It holds only locks, so only `check` applies
    #[arg(long, global = true)]
    pub quorum: bool,
    /// Trust these certificate authorities (PEM) for rediss://
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// Present this client certificate (PEM) to rediss://
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The private key (PEM) of --tls-cert
    #[arg(long, global = true, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Action {
    /// List the submits that may have taken effect
    Doubts(Listing),
    /// Show what happened to one submit, and what to do next
    Show(Showing),
    /// Settle a doubt, once you know what happened
    Resolve(Resolving),
    /// Drop a stored response, and keep the fact that the submit ran
    Erase(Erasing),
    /// Say whether the store is safe to use
    Check,
}

#[derive(Args)]
pub struct Listing {
    /// Print one JSON object a line, as each doubt is found
    #[arg(long)]
    pub json: bool,
    /// Only doubts with this idempotency key
    #[arg(long, allow_hyphen_values = true)]
    pub key: Option<String>,
    /// Only doubts with this path
    #[arg(long)]
    pub path: Option<String>,
    /// Only doubts whose label contains this text
    #[arg(long, allow_hyphen_values = true)]
    pub label: Option<String>,
}

#[derive(Args)]
#[command(override_usage = "tower-once show ID\n       \
    tower-once show --user ID --method POST --path PATH --key KEY\n       \
    tower-once show --job SCOPE --key KEY")]
pub struct Showing {
    /// The record's id, from `doubts`, a log or an in-doubt response
    #[arg(conflicts_with_all = ["user", "scope", "method", "path", "key", "token", "job"])]
    pub id: Option<RecordId>,
    /// The user's id. Repeat it for each part of --scope
    #[arg(long, value_name = "ID")]
    pub user: Vec<String>,
    /// The layer's scope: extension, header:NAME, cookie:NAME, host or shared. Join several with
    /// `and` or `or`, as in 'host and extension'
    #[arg(long, default_value = "extension")]
    pub scope: String,
    /// The request's method
    #[arg(long, default_value = "POST")]
    pub method: String,
    /// The request's whole path, such as /payments
    #[arg(long)]
    pub path: Option<String>,
    /// The idempotency key, or the job's key
    #[arg(long, allow_hyphen_values = true)]
    pub key: Option<String>,
    /// The form token, for a route that uses tokens
    #[arg(long, allow_hyphen_values = true, conflicts_with_all = ["key", "job"])]
    pub token: Option<String>,
    /// Find a job with this scope, and not a request
    #[arg(long, value_name = "SCOPE", conflicts_with_all = ["user", "scope", "method", "path"])]
    pub job: Option<String>,
    /// Also print the stored response and the steps' values, which are the user's data
    #[arg(long)]
    pub reveal: bool,
}

#[derive(Args)]
#[command(group = ArgGroup::new("finding").required(true).args(["no_effect", "done", "step_done"]))]
#[command(group = ArgGroup::new("answer").args(["status", "value"]))]
#[command(group = ArgGroup::new("details").multiple(true)
    .args(["status", "body", "header", "value"]).conflicts_with_all(["no_effect", "step_done"]))]
pub struct Resolving {
    /// The record's id
    pub id: RecordId,
    /// The run, or its open step, had no effect, so it may run again
    #[arg(long)]
    pub no_effect: bool,
    /// The whole submit is done. Give --status for a request, or --value for a job
    #[arg(long)]
    pub done: bool,
    /// This step took effect and gave this value, so the remaining steps may run
    #[arg(long, num_args = 2, value_names = ["NAME", "JSON"], allow_negative_numbers = true)]
    #[arg(action = clap::ArgAction::Set)]
    pub step_done: Option<Vec<String>>,
    /// The status that retries will get
    #[arg(long, value_name = "CODE", value_parser = clap::value_parser!(u16).range(200..600))]
    pub status: Option<u16>,
    /// A file with the body that retries will get
    #[arg(long, value_name = "FILE", conflicts_with = "value")]
    pub body: Option<PathBuf>,
    /// A header that retries will get. A JSON body gets its Content-Type without this
    #[arg(long, value_name = "NAME: VALUE", conflicts_with = "value")]
    pub header: Vec<String>,
    /// The value that later deliveries of a job will get
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    pub value: Option<String>,
    /// Refuse if the record has changed since `show` printed this revision
    #[arg(long)]
    pub revision: Option<String>,
    /// The size limit, if the service has raised max_response_body, max_value or max_step_values
    #[arg(long, value_name = "BYTES")]
    pub max_bytes: Option<usize>,
    /// Do not ask
    #[arg(long)]
    pub yes: bool,
}

#[derive(Args)]
pub struct Erasing {
    /// The record's id
    pub id: RecordId,
    /// Do not ask
    #[arg(long)]
    pub yes: bool,
}

impl Arguments {
    /// Exits after `--help` and `--version`.
    pub fn read() -> Result<Self, Failure> {
        use clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand as NoArguments;
        Self::try_parse().map_err(|error| {
            if !error.use_stderr() || error.kind() == NoArguments {
                error.exit();
            }
            // The usage and a hint follow the first empty line.
            let text = error.to_string();
            let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            let cause = Vec::from_iter(cause.lines().map(str::trim)).join(" ");
            Failure::new(Status::Usage, format!("{cause}; see --help"))
        })
    }
}
