//! What a code generator would make of `bank.proto`, written out so that building needs no
//! `protoc`. Nothing here knows of the layer.

use std::convert::Infallible;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::uri::PathAndQuery;
use tonic::body::Body;
use tonic::client::GrpcService;
use tonic::server::NamedService;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::{BoxError, Service, service_fn};

const WITHDRAW: &str = "/bank.Bank/Withdraw";

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Withdrawal {
    #[prost(uint64, tag = "1")]
    pub(crate) cents: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Receipt {
    #[prost(uint64, tag = "1")]
    pub(crate) number: u64,
    #[prost(uint64, tag = "2")]
    pub(crate) cents: u64,
}

/// Serves `Withdraw` with the function that it holds.
#[derive(Clone)]
pub(crate) struct BankServer<F>(pub(crate) F);

impl<F> NamedService for BankServer<F> {
    const NAME: &'static str = "bank.Bank";
}

impl<F, Reply> Service<http::Request<Body>> for BankServer<F>
where
    F: FnMut(Request<Withdrawal>) -> Reply + Clone + Send + 'static,
    Reply: Future<Output = Result<Response<Receipt>, Status>> + Send,
{
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let withdraw = service_fn(self.0.clone());
        Box::pin(async move {
            let mut grpc = tonic::server::Grpc::new(ProstCodec::default());
            Ok(match request.uri().path() {
                WITHDRAW => grpc.unary(withdraw, request).await,
                _ => Status::unimplemented("no such method").into_http(),
            })
        })
    }
}

/// Calls `Withdraw`.
pub(crate) async fn withdraw<C>(
    channel: C,
    request: Request<Withdrawal>,
) -> Result<Response<Receipt>, Status>
where
    C: GrpcService<Body>,
    C::ResponseBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let mut grpc = tonic::client::Grpc::new(channel);
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    grpc.unary(request, PathAndQuery::from_static(WITHDRAW), ProstCodec::default()).await
}
