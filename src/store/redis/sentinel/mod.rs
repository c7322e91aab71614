//! A primary that Sentinels name, followed through its failovers.
//!
//! A replaced primary can go on taking writes for many seconds, with no error to show for it. So
//! every Sentinel is asked all the time, and the one with the latest configuration is trusted.

mod reports;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::time::sleep;

use self::reports::{PrimaryChoice, SentinelReport};
use super::endpoint::{Address, Endpoint};
use super::failure::{refused, refused_by};
use super::handshake::ServerRole;
use super::link::Link;
use super::node::Node;
use super::runtimes::{OwnedTask, until};
use super::watch::KnownServers;
use crate::store::StoreError;
use crate::sync::{Mutex, RwLock};

/// The time between two questions to one Sentinel, which is as often as it takes a step.
const POLL: Duration = Duration::from_millis(100);

/// A Sentinel's place in the list, and whether it answered.
type SentinelAnswer = (usize, Result<(), StoreError>);

/// The Sentinels and what they have said, which every runtime of a store shares.
pub(super) struct Group {
    /// Each one, and whether it answered the last question.
    sentinels: Vec<(Endpoint, AtomicBool)>,
    name: String,
    /// Has the data servers' credentials, database and TLS.
    login: Endpoint,
    servers: Arc<KnownServers>,
    choice: Mutex<PrimaryChoice>,
}

pub(super) struct Sentinel {
    current: Arc<RwLock<CurrentPrimary>>,
    _follower: OwnedTask,
}

struct CurrentPrimary {
    node: Arc<Node>,
    /// Set while the primary is being replaced: what it takes now, its successor may never get.
    paused_until: Option<Instant>,
}

impl Group {
    pub(super) fn new(
        sentinels: Vec<Endpoint>,
        name: String,
        login: Endpoint,
        servers: Arc<KnownServers>,
    ) -> Result<Self, StoreError> {
        if sentinels.is_empty() {
            return Err(refused("no Sentinel was given"));
        }
        let choice = PrimaryChoice::new(sentinels.len()).into();
        let sentinels = sentinels.into_iter().map(|sentinel| (sentinel, true.into())).collect();
        Ok(Self { sentinels, name, login, servers, choice })
    }

    pub(super) async fn connect(self: Arc<Self>) -> Result<Sentinel, StoreError> {
        let (sender, mut answers) = mpsc::channel(self.sentinels.len());
        let start = |place| OwnedTask::spawn(Arc::clone(&self).poll(place, sender.clone()));
        let pollers: Vec<_> = (0..self.sentinels.len()).map(start).collect();
        let (primary, paused_until) = self.first_verdict(&mut answers).await?;
        let node = self.open(primary);
        let checked = node.check().await;
        self.choice.lock().is_primary_down = checked.is_err();
        checked?;
        let current = Arc::new(RwLock::new(CurrentPrimary { node, paused_until }));
        let follower = OwnedTask::spawn(self.follow(answers, pollers, Arc::clone(&current)));
        Ok(Sentinel { current, _follower: follower })
    }

    fn open(&self, primary: Address) -> Arc<Node> {
        Node::open(&self.login.at(primary), ServerRole::Primary, &self.servers)
    }

    /// Hears every Sentinel, since the quickest can be out of date. Once one has named a primary,
    /// the others have only the response timeout left.
    async fn first_verdict(
        &self,
        answers: &mut mpsc::Receiver<SentinelAnswer>,
    ) -> Result<(Address, Option<Instant>), StoreError> {
        let mut unheard: Vec<_> = (0..self.sentinels.len()).collect();
        let (mut cause, mut deadline) = (refused("no Sentinel answers"), None);
        while !unheard.is_empty()
            && let Some((place, answer)) = until(deadline, answers.recv()).await
        {
            unheard.retain(|&other| other != place);
            let end = tokio::time::Instant::now() + self.servers.settings.response_timeout;
            match answer {
                Ok(()) => deadline = deadline.or(Some(end)),
                Err(error) => cause = error,
            }
        }
        let verdict = self.choice.lock().verdict(Instant::now());
        verdict.ok_or_else(|| refused_by(format!("cannot find the Redis primary: {cause}"), cause))
    }

    async fn follow(
        self: Arc<Self>,
        mut answers: mpsc::Receiver<SentinelAnswer>,
        _pollers: Vec<OwnedTask>,
        current: Arc<RwLock<CurrentPrimary>>,
    ) {
        let mut node = Arc::clone(&current.read().node);
        // A Sentinel that does not answer keeps its last word.
        while answers.recv().await.is_some() {
            let verdict = {
                let mut choice = self.choice.lock();
                choice.is_primary_down = node.is_down();
                choice.verdict(Instant::now())
            };
            let Some((primary, paused_until)) = verdict else { continue };
            if primary != *node.endpoint().address() {
                node = self.open(primary);
                tracing::warn!(server = %node.endpoint(), "Sentinel has named a new Redis primary");
            }
            *current.write() = CurrentPrimary { node: Arc::clone(&node), paused_until };
        }
    }

    async fn poll(self: Arc<Self>, place: usize, answers: mpsc::Sender<SentinelAnswer>) {
        let (server, is_answering) = &self.sentinels[place];
        let sentinel = Link::open(server.clone(), None, self.servers.settings.response_timeout);
        loop {
            let report = SentinelReport::ask(&sentinel, &self.name).await;
            let answer =
                report.map(|report| self.choice.lock().hear(place, report, Instant::now()));
            if let (true, Err(error)) =
                (is_answering.swap(answer.is_ok(), Ordering::Relaxed), &answer)
            {
                tracing::warn!(%server, %error, "a Sentinel does not answer");
            }
            if answers.send((place, answer)).await.is_err() {
                return;
            }
            sleep(POLL).await;
        }
    }
}

impl Sentinel {
    pub(super) fn primary(&self) -> Arc<Node> {
        Arc::clone(&self.current.read().node)
    }

    pub(super) fn usable_primary(&self) -> Result<Arc<Node>, StoreError> {
        let current = self.current.read();
        if current.paused_until.is_some_and(|end| Instant::now() < end) {
            return Err(refused("Sentinel is replacing the Redis primary"));
        }
        Ok(Arc::clone(&current.node))
    }
}
