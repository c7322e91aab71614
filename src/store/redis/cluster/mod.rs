//! A Redis Cluster: each key goes to the primary that holds its slot.
//!
//! A command is sent again only after a redirect, which says that it changed nothing. So an error
//! means here what it means on one server.

mod readiness;
pub(super) mod slots;
mod survey;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::seq::SliceRandom;
use redis::{Cmd, Value};
use tokio::time::{Instant, sleep};

use self::slots::{Range, Redirect, slot_of};
use self::survey::survey;
use super::Task;
use super::command::{Key, PROBE};
use super::endpoint::{Address, Endpoint};
use super::failure::{self, refused};
use super::link::FIRST_DIAL;
use super::node::{Load, Node, Settings};
use super::route::Shard;
use super::server::{Abilities, Role};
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
    shared: Arc<Shared>,
    _surveyor: Task,
}

struct Shared {
    /// Has the credentials and TLS for every node.
    login: Endpoint,
    settings: Settings,
    map: RwLock<Map>,
    /// Set by a reply that contradicts the map.
    is_stale: AtomicBool,
}

#[derive(Default)]
struct Map {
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
        settings: Settings,
    ) -> Result<(Self, Abilities), StoreError> {
        let ranges = survey(&seeds, settings.response_timeout.max(FIRST_DIAL)).await?;
        let map = Map::of(&ranges, |range| {
            let role = Role::Member(range.probe());
            Arc::new(Node::open(login.at(range.primary.clone()), role, settings))
        });
        let nodes = map.nodes.values().cloned().collect();
        let abilities = readiness::check(nodes, settings.response_timeout).await?;
        let shared = Arc::new(Shared { login, settings, map: map.into(), is_stale: false.into() });
        let surveyor = Task::spawn(Arc::clone(&shared).keep_map(seeds, ranges));
        Ok((Self { shared, _surveyor: surveyor }, abilities))
    }

    pub(super) async fn send(
        &self,
        key: &Key,
        command: &Cmd,
        load: Load,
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
            node = shared.node(to);
            reply = match is_ask {
                true => Box::pin(node.send_asking(command, load)).await?,
                false => node.send(command, load).await?,
            };
        }
        // A primary that is cut off from the others says this, and never learns of its successor.
        if failure::has_code(&reply, "CLUSTERDOWN") {
            shared.is_stale.store(true, Ordering::Relaxed);
        }
        Ok(reply)
    }

    /// The primaries as the cluster names them now, since an idle store's map can be out of date.
    pub(super) async fn shards(&self) -> Result<(u64, Vec<Shard>), StoreError> {
        let node = self.shared.map.read().owner(0)?;
        let reply = node.send(&slots::question(), Load::default()).await?;
        slots::shards(reply, node.endpoint().address())
    }

    pub(super) fn node(&self, address: &Address) -> Arc<Node> {
        self.shared.node(address.clone())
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

impl Shared {
    fn node(&self, address: Address) -> Arc<Node> {
        let mut map = self.map.write();
        Arc::clone(map.nodes.entry(address).or_insert_with_key(|address| self.open(address, PROBE)))
    }

    fn open(&self, address: &Address, probe: RecordId) -> Arc<Node> {
        let endpoint = self.login.at(address.clone());
        let node = Node::open(endpoint, Role::Member(probe), self.settings);
        node.check_later();
        Arc::new(node)
    }

    async fn keep_map(self: Arc<Self>, seeds: Vec<Endpoint>, mut ranges: Vec<Range>) {
        let mut routine = Instant::now() + ROUTINE;
        loop {
            sleep(RESURVEY).await;
            let is_stale = self.is_stale.swap(false, Ordering::Relaxed);
            let has_lost_a_node = self.map.read().nodes.values().any(|node| node.is_down());
            if !is_stale && !has_lost_a_node && Instant::now() < routine {
                continue;
            }
            routine = Instant::now() + ROUTINE;
            match survey(&self.informants(&seeds, &ranges), self.settings.response_timeout).await {
                Ok(latest) => ranges = latest,
                Err(error) => tracing::debug!(%error, "cannot read the Redis cluster's map"),
            }
            self.adopt(&ranges);
        }
    }

    /// Every known node, in an order that spreads the load and soon gets past one that is out of
    /// date. The seeds come last: their names can lead somewhere when every address has changed.
    fn informants(&self, seeds: &[Endpoint], ranges: &[Range]) -> Vec<Endpoint> {
        let members = ranges.iter().flat_map(|range| range.replicas.iter().chain([&range.primary]));
        let members: HashSet<_> = members.collect();
        let mut nodes: Vec<_> =
            members.iter().map(|&member| self.login.at(member.clone())).collect();
        nodes.shuffle(&mut rand::rng());
        nodes.extend(seeds.iter().filter(|seed| !members.contains(seed.address())).cloned());
        nodes
    }

    /// Keeps the connections to the nodes that still hold slots, and lets go of the others.
    fn adopt(&self, ranges: &[Range]) {
        let mut map = self.map.write();
        *map = Map::of(ranges, |range| {
            let known = map.nodes.get(&range.primary).cloned();
            known.unwrap_or_else(|| self.open(&range.primary, range.probe()))
        });
    }
}

impl Map {
    fn of(ranges: &[Range], node_at: impl Fn(&Range) -> Arc<Node>) -> Self {
        let mut map = Self::default();
        for range in ranges {
            let node = map.nodes.entry(range.primary.clone()).or_insert_with(|| node_at(range));
            map.owners.push((range.last, Arc::clone(node)));
        }
        map
    }

    fn owner(&self, slot: u16) -> Result<Arc<Node>, StoreError> {
        let range = self.owners.get(self.owners.partition_point(|(last, _)| *last < slot));
        let owner = range.map(|(_, node)| Arc::clone(node));
        owner.ok_or_else(|| refused("no node of the Redis cluster has the record's slot"))
    }
}
