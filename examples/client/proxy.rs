//! A bad network: a proxy that delivers requests and loses their responses.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, copy, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// Cuts the first `losses` connections once `let_through` bytes of the response have passed.
pub(crate) async fn run(
    listener: TcpListener,
    server: SocketAddr,
    mut losses: usize,
    let_through: u64,
) -> io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let (client, _) = listener.accept().await?;
        while connections.try_join_next().is_some() {}
        connections.spawn(relay(client, server, (losses > 0).then_some(let_through)));
        losses = losses.saturating_sub(1);
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, cut_at: Option<u64>) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let Some(cut_at) = cut_at else {
        return copy_bidirectional(&mut client, &mut server).await.map(drop);
    };
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let response = async {
        copy(&mut (&mut from_server).take(cut_at), &mut to_client).await?;
        // One byte more shows that the server has answered.
        from_server.read_u8().await
    };
    tokio::select! {
        result = copy(&mut from_client, &mut to_server) => result.map(drop),
        result = response => result.map(drop),
    }
}
