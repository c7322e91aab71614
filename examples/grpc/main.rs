//! The layer on a tonic server, with the key in the call's metadata.
//!
//! `cargo run --example grpc` serves `bank.proto`, sends itself one withdrawal twice, prints both
//! replies, and goes on serving until Ctrl-C. A call signs in with the metadata
//! `authorization: Bearer TOKEN`.

pub(crate) mod bank;
#[path = "../common/sign_in.rs"]
#[allow(clippy::duplicate_mod, reason = "the tests compile several examples together")]
pub(crate) mod sign_in;

use std::env;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::timeout;
use tonic::service::InterceptorLayer;
use tonic::transport::{Endpoint, Server, server::TcpIncoming};
use tonic::{Request, Response, Status};
use tower_once::{BoxError, OnceLayer, Scope, store::MemoryStore};

use self::bank::{BankServer, Receipt, Withdrawal};
use self::sign_in::{User, Users};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt::init();
    let accounts = sign_in::accounts_from_env()?;
    let port = env::var("PORT").map_or(Ok(50051), |port| port.parse());
    let port = port.map_err(|_| "PORT must be a number from 0 to 65535")?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    let address = listener.local_addr()?;
    println!("listening on http://{address}");
    let server = serve(listener, Users::new(&accounts), Arc::default(), tokio::signal::ctrl_c());
    let (_, token) = &accounts[0];
    tokio::try_join!(server, withdraw_twice(address, token)).map(drop)
}

/// Counts the withdrawals that it pays in `paid`, until `stop` completes.
pub(crate) async fn serve(
    listener: TcpListener,
    users: Users,
    paid: Arc<AtomicUsize>,
    stop: impl Future,
) -> Result<(), BoxError> {
    let authenticate = move |mut request: Request<()>| {
        let user = users.sign_in(request.metadata().as_ref());
        let user = user.ok_or_else(|| Status::unauthenticated("send a valid bearer token"))?;
        request.extensions_mut().insert(user);
        Ok(request)
    };
    let once =
        OnceLayer::builder(MemoryStore::new(), Scope::extension(|user: &User| user.0.clone()))
            .build()?;
    let bank = BankServer(move |request| withdraw(Arc::clone(&paid), request));
    Server::builder()
        // The sign-in goes outside the layer, so that the layer knows the user.
        .layer(InterceptorLayer::new(authenticate))
        .layer(once.clone())
        .add_service(bank)
        .serve_with_incoming_shutdown(TcpIncoming::from(listener), async { drop(stop.await) })
        .await?;
    Ok(timeout(Duration::from_secs(30), once.drain()).await?)
}

async fn withdraw(
    paid: Arc<AtomicUsize>,
    request: Request<Withdrawal>,
) -> Result<Response<Receipt>, Status> {
    let Withdrawal { cents } = request.into_inner();
    if cents == 0 {
        // This status says that nothing happened, so the key can be used for a corrected call.
        return Err(Status::invalid_argument("the amount is zero"));
    }
    let number = paid.fetch_add(1, Ordering::SeqCst) as u64 + 1;
    Ok(Response::new(Receipt { number, cents }))
}

async fn withdraw_twice(address: SocketAddr, token: &str) -> Result<(), BoxError> {
    let channel = Endpoint::try_from(format!("http://{address}"))?.connect().await?;
    for _ in 0..2 {
        let mut request = Request::new(Withdrawal { cents: 500 });
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse()?);
        request.metadata_mut().insert("idempotency-key", "withdrawal-1".parse()?);
        let response = bank::withdraw(channel.clone(), request).await?;
        let replayed = response.metadata().contains_key("idempotent-replayed");
        println!("{:?}, replayed: {replayed}", response.get_ref());
    }
    Ok(())
}
