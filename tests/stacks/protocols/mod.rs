//! GraphQL, JSON-RPC and Connect. `tests/graphql` has the tests against async-graphql.

mod connect;
#[cfg(feature = "axum")]
mod connect_refusals;
mod graphql;
mod guard;
mod json_rpc;
mod on_reject;
mod own_middleware;
#[cfg(feature = "axum")]
mod replies;
