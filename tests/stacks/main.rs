//! The crate among its neighbours: hyper, tonic, tower-http, webhooks, clients and queues.

mod client;
mod contract;
#[cfg(feature = "axum")]
mod deploys;
#[path = "../doubles/faulty.rs"]
mod faulty;
mod grpc;
mod grpc_streams;
mod jobs;
mod middleware;
mod plain_hyper;
mod protocols;
#[cfg(feature = "reqwest")]
mod reqwest;
mod retry_policy;
mod router;
mod support;
mod webhook;

#[path = "../../examples"]
#[expect(dead_code, reason = "the examples' `main` functions")]
mod examples {
    #[path = "client/main.rs"]
    pub(crate) mod client;
    #[path = "grpc/main.rs"]
    pub(crate) mod grpc;
    pub(crate) mod hyper;
    pub(crate) mod queue;
    pub(crate) mod webhook;
}
