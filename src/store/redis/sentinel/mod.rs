//! A primary that Sentinels name, followed through its failovers.
//!
//! A replaced primary can go on taking writes for many seconds, with no error to show for it. So
//! every Sentinel is asked all the time, and the one with the latest configuration is believed.

mod report;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use redis::{Cmd, Value};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use self::report::Report;
use super::Task;
use super::endpoint::{Address, Endpoint};
use super::failure::{refused, refused_by};
use super::link::Link;
use super::node::{Node, Settings};
use super::server::Role;
use crate::store::StoreError;

/// The time between two questions to one Sentinel, which is as often as it takes a step.
const POLL: Duration = Duration::from_millis(100);
/// How long one failover can keep calls from the primary. A stuck one lasts for minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// A Sentinel's place in the list, and what it said.
type Answer = (usize, Result<Report, StoreError>);

pub(super) struct Sentinel {
    current: Arc<RwLock<Current>>,
    _follower: Task,
}

struct Current {
    node: Arc<Node>,
    /// Set while the primary is being replaced: what it takes now, its successor may never get.
    paused_until: Option<Instant>,
}

impl Sentinel {
    /// `login` is an endpoint with the data servers' credentials, database and TLS.
    pub(super) async fn connect(
        sentinels: Vec<Endpoint>,
        name: &str,
        login: Endpoint,
        settings: Settings,
    ) -> Result<Self, StoreError> {
        let mut panel = Panel::open(sentinels, name, settings.response_timeout);
        let primary = panel.first_verdict(settings.response_timeout).await?;
        let node = Node::open(login.at(primary), Role::Primary, settings);
        node.check().await?;
        let current = Arc::new(RwLock::new(Current { node: Arc::new(node), paused_until: None }));
        Ok(Self { _follower: Task::spawn(follow(panel, Arc::clone(&current), settings)), current })
    }

    pub(super) async fn send(&self, command: &Cmd, is_claim: bool) -> Result<Value, StoreError> {
        self.usable_primary()?.send(command, is_claim).await
    }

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

async fn follow(mut panel: Panel, current: Arc<RwLock<Current>>, settings: Settings) {
    let mut node = Arc::clone(&current.read().node);
    loop {
        // A Sentinel that does not answer keeps its last word.
        let _ = panel.listen().await;
        let Some((primary, paused_until)) = panel.verdict(Some(node.endpoint().address())) else {
            continue;
        };
        if primary != node.endpoint().address() {
            let endpoint = node.endpoint().at(primary.clone());
            tracing::warn!(server = %endpoint, "Sentinel has named a new Redis primary");
            node = Arc::new(Node::open(endpoint, Role::Primary, settings).check_later());
        }
        *current.write() = Current { node: Arc::clone(&node), paused_until };
    }
}

/// The Sentinels, and the last word of each.
struct Panel {
    words: Vec<Option<Word>>,
    answers: mpsc::Receiver<Answer>,
    _pollers: Vec<Task>,
}

struct Word {
    report: Report,
    leaving_since: Option<Instant>,
}

impl Panel {
    fn open(sentinels: Vec<Endpoint>, name: &str, response_timeout: Duration) -> Self {
        let (sender, answers) = mpsc::channel(sentinels.len().max(1));
        let words = sentinels.iter().map(|_| None).collect();
        let start = |(place, endpoint)| {
            let link = Link::open(endpoint, Role::Any, response_timeout);
            Task::spawn(poll(link, name.to_owned(), place, sender.clone()))
        };
        Self { words, answers, _pollers: sentinels.into_iter().enumerate().map(start).collect() }
    }

    /// Takes in the next answer, and gives the place of the Sentinel that it came from.
    async fn listen(&mut self) -> (usize, Result<(), StoreError>) {
        let Some((place, answer)) = self.answers.recv().await else {
            // The pollers end only with the runtime.
            return std::future::pending().await;
        };
        let noted = answer.map(|report| {
            let earlier = self.words[place].take().and_then(|word| word.leaving_since);
            let leaving_since = report.is_leaving.then(|| earlier.unwrap_or_else(Instant::now));
            self.words[place] = Some(Word { report, leaving_since });
        });
        (place, noted)
    }

    /// Hears every Sentinel, since the quickest can be out of date. Once one has named a primary,
    /// the others have only `patience` left.
    async fn first_verdict(&mut self, patience: Duration) -> Result<Address, StoreError> {
        let mut unheard: Vec<_> = (0..self.words.len()).collect();
        let mut cause = refused("no Sentinel was given");
        while !unheard.is_empty() {
            let (place, noted) = self.listen().await;
            unheard.retain(|&other| other != place);
            match noted {
                Ok(()) => break,
                Err(error) => cause = error,
            }
        }
        let the_rest = async {
            while !unheard.is_empty() {
                let (place, _) = self.listen().await;
                unheard.retain(|&other| other != place);
            }
        };
        let _ = timeout(patience, the_rest).await;
        let primary = self.verdict(None).map(|(primary, _)| primary.clone());
        primary.ok_or_else(|| refused_by(format!("cannot find the Redis primary: {cause}"), cause))
    }

    /// The primary of the latest epoch, where a tie goes to the one in use, and the end of its pause.
    fn verdict(&self, in_use: Option<&Address>) -> Option<(&Address, Option<Instant>)> {
        let words = || self.words.iter().flatten();
        let reports = words().map(|word| &word.report);
        let latest =
            reports.max_by_key(|report| (report.epoch, Some(&report.primary) == in_use))?;
        let agreeing = words().filter(|word| word.report.epoch == latest.epoch);
        let leaving_since = agreeing.filter_map(|word| word.leaving_since).max();
        Some((&latest.primary, leaving_since.map(|since| since + LONGEST_PAUSE)))
    }
}

async fn poll(sentinel: Link, name: String, place: usize, answers: mpsc::Sender<Answer>) {
    let mut was_answering = true;
    loop {
        let answer = Report::ask(&sentinel, &name).await;
        if let (true, Err(error)) = (was_answering, &answer) {
            tracing::warn!(server = %sentinel.endpoint(), %error, "cannot ask a Sentinel");
        }
        was_answering = answer.is_ok();
        if answers.send((place, answer)).await.is_err() {
            return;
        }
        sleep(POLL).await;
    }
}
