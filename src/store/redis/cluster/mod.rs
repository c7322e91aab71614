//! A Redis Cluster: each key goes to the primary that holds its slot.
//!
//! A command is sent again only after a redirect, which says that it changed nothing. So an error
//! means here what it means on one server.

pub(super) mod slots;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rand::seq::SliceRandom;
use redis::{Cmd, Value};
use tokio::time::{Instant, sleep, timeout};

use self::slots::{Redirect, SlotRange, slot_of};
use super::command::{PROBE, RedisKey};
use super::endpoint::{Address, Endpoint};
use super::failure::{self, refused, refused_by};
use super::handshake::ServerRole;
use super::link::{FIRST_DIAL, Link};
use super::node::{self, CallLoad, Node};
use super::runtimes::OwnedTask;
use super::watch::KnownServers;
use crate::RecordId;
use crate::store::StoreError;
use crate::sync::RwLock;

/// The redirects that one command follows. A slot that moves twice under it takes four.
const REDIRECTS: usize = 5;
/// The time between two surveys while the map is in doubt.
const RESURVEY: Duration = Duration::from_millis(200);
/// The same while nothing is amiss, so that new replicas are known before they are needed.
const ROUTINE: Duration = Duration::from_secs(30);

pub(super) struct Cluster {
    shared: Arc<ClusterView>,
    _surveyor: OwnedTask,
}

struct ClusterView {
    /// Has the credentials and TLS for every node.
    login: Endpoint,
    servers: Arc<KnownServers>,
    map: RwLock<SlotMap>,
    /// Set by a reply that contradicts the map.
    is_stale: AtomicBool,
}

#[derive(Default)]
struct SlotMap {
    /// The last slot of each range, in order, and its primary.
    owners: Vec<(u16, Arc<Node>)>,
    /// The primaries, and the nodes that redirects have named since the last survey.
    nodes: HashMap<Address, Arc<Node>>,
}

impl Cluster {
    /// `login` comes from [`common_login`].
    pub(super) async fn connect(
        seeds: Vec<Endpoint>,
        login: Endpoint,
        servers: Arc<KnownServers>,
    ) -> Result<Self, StoreError> {
        let patience = servers.settings.response_timeout;
        let ranges = survey(&seeds, patience.max(FIRST_DIAL)).await?;
        let shared = Arc::new(ClusterView {
            login,
            servers,
            map: RwLock::default(),
            is_stale: false.into(),
        });
        shared.adopt(&ranges);
        let nodes: Vec<_> = shared.map.read().nodes.values().cloned().collect();
        wait_until_ready(&nodes, patience).await?;
        let surveyor = OwnedTask::spawn(Arc::clone(&shared).keep_map(seeds, ranges));
        Ok(Self { shared, _surveyor: surveyor })
    }

    pub(super) async fn send(
        &self,
        key: &RedisKey,
        command: &Cmd,
        load: CallLoad,
    ) -> Result<Value, StoreError> {
        let shared = &*self.shared;
        let mut node = shared.map.read().owner(slot_of(key))?;
        let mut reply = node.send(command, load).await?;
        let mut redirects = 0;
        while let Some(Redirect { to, is_ask }) = Redirect::of(&reply, node.endpoint().address()) {
            if !is_ask {
                shared.is_stale.store(true, Ordering::Relaxed);
            }
            if redirects == REDIRECTS {
                return Err(refused("the Redis cluster's nodes disagree on which has the record"));
            }
            redirects += 1;
            node = self.node(to);
            reply = node.send(command, CallLoad { is_asking: is_ask, ..load }).await?;
        }
        // A primary that is cut off from the others says this, and never learns of its successor.
        if failure::has_code(&reply, "CLUSTERDOWN") {
            shared.is_stale.store(true, Ordering::Relaxed);
        }
        Ok(reply)
    }

    /// The primaries as the cluster names them now, since an idle store's map can be out of date.
    pub(super) async fn shards(&self) -> Result<(u64, Vec<SlotRange>), StoreError> {
        let node = self.shared.map.read().owner(0)?;
        let reply = node.send(&slots::question(), CallLoad::default()).await?;
        slots::shards(reply, node.endpoint().address())
    }

    pub(super) fn node(&self, address: Address) -> Arc<Node> {
        let open = |address: &Address| self.shared.open(address, PROBE);
        Arc::clone(self.shared.map.write().nodes.entry(address).or_insert_with_key(open))
    }

    pub(super) fn seed(&self) -> &Endpoint {
        &self.shared.login
    }
}

/// An endpoint with the credentials and TLS for every node.
pub(super) fn common_login(seeds: &[Endpoint]) -> Result<Endpoint, StoreError> {
    let first = seeds.first().ok_or_else(|| refused("no node of the Redis cluster was given"))?;
    if !seeds.iter().all(|seed| seed.logs_in_as(first)) {
        return Err(refused(
            "a cluster's URLs must have the same scheme, credentials and database",
        ));
    }
    let login = first.clone();
    #[cfg(feature = "redis-tls")]
    let login = login.named_as(seeds);
    Ok(login)
}

impl ClusterView {
    fn open(&self, address: &Address, probe: RecordId) -> Arc<Node> {
        Node::open(&self.login.at(address.clone()), ServerRole::Member(probe), &self.servers)
    }

    async fn keep_map(self: Arc<Self>, seeds: Vec<Endpoint>, mut ranges: Vec<SlotRange>) {
        let mut routine = Instant::now() + ROUTINE;
        loop {
            sleep(RESURVEY).await;
            let is_stale = self.is_stale.swap(false, Ordering::Relaxed);
            let has_lost_a_node = self
                .map
                .read()
                .nodes
                .values()
                .any(|node| node.is_down() || node.watch.has_canary_moved());
            if !is_stale && !has_lost_a_node && Instant::now() < routine {
                continue;
            }
            routine = Instant::now() + ROUTINE;
            let informants = self.informants(&seeds, &ranges);
            match survey(&informants, self.servers.settings.response_timeout).await {
                Ok(latest) => ranges = latest,
                Err(error) => tracing::debug!(%error, "cannot read the Redis cluster's map"),
            }
            self.adopt(&ranges);
        }
    }

    /// Every known node, in an order that spreads the load and soon gets past one that is out of
    /// date. The seeds come last: their names can lead somewhere when every address has changed.
    fn informants(&self, seeds: &[Endpoint], ranges: &[SlotRange]) -> Vec<Endpoint> {
        let members = ranges.iter().flat_map(|range| range.replicas.iter().chain([&range.primary]));
        let members: HashSet<_> = members.collect();
        let mut nodes: Vec<_> =
            members.iter().map(|&member| self.login.at(member.clone())).collect();
        nodes.shuffle(&mut rand::rng());
        nodes.extend(seeds.iter().filter(|seed| !members.contains(seed.address())).cloned());
        nodes
    }

    /// Keeps the connections to the nodes that still hold slots, and lets go of the others.
    fn adopt(&self, ranges: &[SlotRange]) {
        let mut map = self.map.write();
        let SlotMap { nodes: mut known, .. } = std::mem::take(&mut *map);
        for range in ranges {
            let node = map.nodes.entry(range.primary.clone()).or_insert_with_key(|primary| {
                let probe = range.probe();
                let node = known.remove(primary).unwrap_or_else(|| self.open(primary, probe));
                node.watch.place_canary(probe);
                node
            });
            let owner = (range.last, Arc::clone(node));
            map.owners.push(owner);
        }
    }
}

impl SlotMap {
    fn owner(&self, slot: u16) -> Result<Arc<Node>, StoreError> {
        let range = self.owners.get(self.owners.partition_point(|(last, _)| *last < slot));
        let owner = range.map(|(_, node)| Arc::clone(node));
        owner.ok_or_else(|| refused("no node of the Redis cluster has the record's slot"))
    }
}

/// One primary must be ready. Another that is down costs only its own slots, but one that is set up
/// wrongly is a mistake to report.
async fn wait_until_ready(nodes: &[Arc<Node>], grace: Duration) -> Result<(), StoreError> {
    let failed = node::check_all(nodes, 1, grace).await;
    let mistake = failed.iter().find(|(_, error)| failure::is_unfit(error));
    if let Some((_, error)) = mistake.or(failed.first().filter(|_| failed.len() == nodes.len())) {
        return Err(error.clone());
    }
    for (node, error) in failed {
        tracing::warn!(
            server = node.endpoint().to_string(),
            error = &error as &dyn std::error::Error,
            "a primary of the Redis cluster is down, so submits for its slots are refused"
        );
    }
    Ok(())
}

/// How long a node has before the next one is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);

/// The map of the first of these nodes to give a whole one within `patience`.
async fn survey(nodes: &[Endpoint], patience: Duration) -> Result<Vec<SlotRange>, StoreError> {
    // The application's function has its own time limit, and its answer then serves these links.
    if let Some(node) = nodes.first() {
        node.credentials().await?;
    }
    let ask_in_turn = |(node, turn): (&Endpoint, u32)| {
        let node = node.clone();
        async move {
            sleep(HEAD_START * turn).await;
            let answer = timeout(patience, ask(&node, patience)).await;
            answer.unwrap_or_else(|_| Err(failure::silent(&node)))
        }
    };
    let mut answers: FuturesUnordered<_> = nodes.iter().zip(0..).map(ask_in_turn).collect();
    let mut first_error = None;
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(ranges) => return Ok(ranges),
            Err(error) => drop(first_error.get_or_insert(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| refused("no node of the Redis cluster was given")))
}

/// Uses a connection of its own, since the node can be a replica or a seed that holds nothing.
async fn ask(node: &Endpoint, patience: Duration) -> Result<Vec<SlotRange>, StoreError> {
    let link = Link::open(node.clone(), None, patience);
    let session = link.session().await?;
    // So a missing permission shows at connect, and not at the first migration. Redis Enterprise
    // turns the command down in other words, and never asks for it.
    let asking = session.send(&redis::cmd("ASKING")).await?;
    if failure::has_code(&asking, "NOPERM") {
        answer(node, asking)?;
    }
    let reply = answer(node, session.send(&slots::question()).await?)?;
    slots::ranges(&reply, node.address())
        .ok_or_else(|| refused(format!("Redis at {node} does not name a primary for every slot")))
}

fn answer(node: &Endpoint, reply: Value) -> Result<Value, StoreError> {
    match reply {
        Value::ServerError(error) => {
            Err(refused_by(format!("cannot use Redis at {node} as a cluster: {error}"), error))
        }
        reply => Ok(reply),
    }
}
