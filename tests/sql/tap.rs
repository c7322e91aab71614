//! A proxy that stops one statement on its way to a database.

use std::sync::Arc;
use std::sync::Mutex;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

type Trap = Arc<Mutex<Option<(&'static str, oneshot::Sender<Caught>)>>>;
type Sent = Arc<Mutex<Vec<String>>>;

pub struct Tap {
    /// The database's URL, by way of the proxy.
    pub url: String,
    trap: Trap,
    sent: Sent,
    _listener: JoinSet<()>,
}

/// A statement that has not reached the server. Dropping it cuts the connection.
pub struct Caught {
    statement: Vec<u8>,
    client: TcpStream,
    server: TcpStream,
}

impl Tap {
    pub async fn before(url: &str) -> Self {
        let address = url.split(['@', '/']).nth(3).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = url.replace(&address, &listener.local_addr().unwrap().to_string());
        let (trap, sent) = (Trap::default(), Sent::default());
        let shared = (Arc::clone(&trap), Arc::clone(&sent));
        let accept = async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(&address).await.unwrap();
                relays.spawn(relay(client, server, shared.clone()));
            }
        };
        Self { url, trap, sent, _listener: JoinSet::from_iter([accept]) }
    }

    /// What clients have sent since the last call, one text for each write.
    pub fn take_sent(&self) -> Vec<String> {
        std::mem::take(&mut self.sent.lock().unwrap())
    }

    /// Catches the next statement that holds `text`.
    pub fn catch(&self, text: &'static str) -> impl Future<Output = Caught> + use<> {
        let (sender, caught) = oneshot::channel();
        *self.trap.lock().unwrap() = Some((text, sender));
        async { caught.await.unwrap() }
    }
}

impl Caught {
    /// Lets the server run the statement, and cuts the connection in place of its reply.
    pub async fn lose_the_reply(mut self) {
        self.server.write_all(&self.statement).await.unwrap();
        self.server.shutdown().await.unwrap();
        // The server closes its side once it has run everything that it was sent.
        let _ = copy(&mut self.server, &mut tokio::io::sink()).await;
    }

    /// Lets the statement through, late, and relays the rest.
    pub async fn release(mut self) {
        self.server.write_all(&self.statement).await.unwrap();
        tokio::spawn(relay(self.client, self.server, Default::default()));
    }
}

async fn relay(
    mut client: TcpStream,
    mut server: TcpStream,
    (trap, record): (Trap, Sent),
) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut sent, mut answered) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        tokio::select! {
            length = client.read(&mut sent) => {
                let statement = &sent[..length?];
                let text = String::from_utf8_lossy(statement);
                let sprung = trap.lock().unwrap().take_if(|(wanted, _)| text.contains(*wanted));
                if let Some((_, sender)) = sprung {
                    let _ = sender.send(Caught { statement: statement.to_vec(), client, server });
                    return Ok(());
                }
                if statement.is_empty() {
                    return Ok(());
                }
                record.lock().unwrap().push(text.into_owned());
                server.write_all(statement).await?;
            }
            length = server.read(&mut answered) => match length? {
                0 => return Ok(()),
                length => client.write_all(&answered[..length]).await?,
            },
        }
    }
}
