//! Listing the records that are not settled, one primary after another.
//!
//! `SCAN` is a plain command, because in a script it would see only one of the shards behind a
//! proxy. The script that follows can only rule keys out, so where it runs on the wrong shard, or is
//! turned down, the scan is slower but still whole.

use std::pin::pin;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use redis::{Cmd, InfoDict, Value};
use serde::{Deserialize, Serialize};

use super::command::{self, RedisKey};
use super::endpoint::RedisShard;
use super::failure::{self, refused};
use super::operations::Operations;
use super::route::Route;
use crate::RecordId;
use crate::store::{Entry, Page, Scan, StoreError, StoreErrorKind};

/// The keys that one page looks at, which takes the server a few milliseconds.
const KEYS: usize = 1000;
/// A page ends with the record that takes it to either of these.
const PAGE_RECORDS: usize = 128;
const PAGE_BYTES: usize = 1 << 20;
/// Whole values that are asked for at a time.
const READS: usize = 8;

/// Gives the places of the keys that it cannot show to be settled. The keys are not declared, since
/// a cluster would turn down those of different slots.
const UNSETTLED: &str = "local version, at = tonumber(ARGV[1]), ARGV[2]
local state_at, settled, places = at + 1, {[ARGV[3] + 0] = true, [ARGV[4] + 0] = true}, {}
for place = 5, #ARGV do
  local head = redis.pcall('GETRANGE', ARGV[place], '0', at)
  if type(head) ~= 'string' or head:byte(1) ~= version or not settled[head:byte(state_at) or -1] then
    places[#places + 1] = place - 5
  end
end
return places";

pub(super) async fn page(store: &Operations, scan: &Scan) -> Result<Page, StoreError> {
    let route = &store.route;
    let mut cursor = ScanCursor::decode(scan.cursor.as_deref())?;
    if cursor.unread.is_empty() {
        let (layout, shards) = route.shards().await?;
        cursor.follow_layout(layout)?;
        let shard = shards.get(cursor.shard).ok_or_else(foreign)?;
        let (server, next, ids) = list(route, shard, cursor.position).await?;
        cursor.advance(server, next, shards.len())?;
        let ids = rule_out_settled(route, shard, ids).await?;
        let ids = check_heads(route, shard, ids, scan).await?;
        cursor.unread = ids.iter().map(|id| *id.as_bytes()).collect();
    }
    let records = read(store, &mut cursor.unread, scan).await?;
    Ok(Page::new(records, cursor.encode()?))
}

/// One step of `SCAN`: the name of the server's process, the next position, and the records.
async fn list(
    route: &Route,
    shard: &RedisShard,
    position: u64,
) -> Result<(String, u64, Vec<RecordId>), StoreError> {
    let step = redis::cmd("SCAN").arg((position, "MATCH", command::PATTERN, "COUNT", KEYS)).take();
    let info = redis::cmd("INFO").arg("server").take();
    let (connection, replies) = route.exchange(shard, vec![step, info]).await?;
    let [listing, info] = <[Value; 2]>::try_from(replies).map_err(|_| failure::unreadable())?;
    let Some([next, Value::Array(keys)]) = listing.as_sequence() else {
        return Err(denied("SCAN", listing));
    };
    let next = redis::from_redis_value_ref(next).map_err(|_| failure::unreadable())?;
    let ids = keys.iter().filter_map(|key| match key {
        Value::BulkString(key) => RedisKey::parse(key),
        _ => None,
    });
    let process = redis::from_redis_value(info).ok().and_then(|info: InfoDict| info.get("run_id"));
    // One connection leads to one process for as long as it lasts.
    let server = process.or_else(|| connection.map(|id| id.to_string())).ok_or_else(|| {
        let message = "listing records on the application's connection needs the run_id of INFO, \
                       to notice a failover; allow +info, or use RedisStore::connect";
        StoreError::new(StoreErrorKind::Unsupported, message)
    })?;
    Ok((server, next, ids.collect()))
}

async fn rule_out_settled(
    route: &Route,
    shard: &RedisShard,
    ids: Vec<RecordId>,
) -> Result<Vec<RecordId>, StoreError> {
    if ids.is_empty() {
        return Ok(ids);
    }
    let mut call = redis::cmd("EVAL");
    call.arg((UNSETTLED, 0, Scan::VERSION, Scan::STATE_AT));
    for state in Scan::SETTLED {
        call.arg(state);
    }
    for &id in &ids {
        call.arg(RedisKey::new(id).as_bytes());
    }
    let Some(Value::Array(places)) = route.exchange(shard, vec![call]).await?.1.pop() else {
        return Ok(ids);
    };
    let at = |place| ids.get(redis::from_redis_value::<usize>(place).ok()?).copied();
    places.into_iter().map(at).collect::<Option<_>>().ok_or_else(failure::unreadable)
}

/// Keeps the records whose first bytes `scan` wants, and those that are on another node by now.
async fn check_heads(
    route: &Route,
    shard: &RedisShard,
    ids: Vec<RecordId>,
    scan: &Scan,
) -> Result<Vec<RecordId>, StoreError> {
    if ids.is_empty() {
        return Ok(ids);
    }
    let head = |&id: &RecordId| -> Cmd {
        redis::cmd("GETRANGE").arg(RedisKey::new(id).as_bytes()).arg(0).arg(Scan::STATE_AT).take()
    };
    let (_, heads) = route.exchange(shard, ids.iter().map(head).collect()).await?;
    let mut wanted = Vec::new();
    for (id, head) in ids.into_iter().zip(heads) {
        match head {
            Value::BulkString(head) if !scan.wants(&head) => {}
            Value::BulkString(_) => wanted.push(id),
            _ if failure::has_code(&head, "WRONGTYPE") => {}
            _ if failure::is_redirect(&head) => wanted.push(id),
            _ => return Err(denied("GETRANGE", head)),
        }
    }
    Ok(wanted)
}

/// Reads from the front of `unread` until the page is full, and finds a record wherever it has moved.
async fn read(
    store: &Operations,
    unread: &mut Vec<[u8; 32]>,
    scan: &Scan,
) -> Result<Vec<(RecordId, Entry)>, StoreError> {
    let ids: Vec<_> = unread.iter().take(PAGE_RECORDS).copied().map(RecordId::from_bytes).collect();
    let reads = stream::iter(ids).map(|id| async move { (id, store.read(id).await) });
    let mut reads = pin!(reads.buffered(READS));
    let (mut records, mut count, mut bytes) = (Vec::new(), 0, 0);
    while bytes < PAGE_BYTES
        && let Some((id, entry)) = reads.next().await
    {
        count += 1;
        if let Some(entry) = entry? {
            bytes += entry.value.len();
            records.extend(scan.wants(&entry.value).then_some((id, entry)));
        }
    }
    unread.drain(..count);
    Ok(records)
}

fn denied(command: &str, reply: Value) -> StoreError {
    if !failure::has_code(&reply, "NOPERM") && !failure::is_unknown_command(&reply) {
        return failure::of_reply(reply);
    }
    let message =
        format!("Redis denies {command}, which listing records needs; allow +scan +getrange");
    StoreError::new(StoreErrorKind::Unsupported, message)
}

/// How often one scan goes back before it gives up.
const RESTARTS: u8 = 3;

#[derive(Default, Serialize, Deserialize)]
struct ScanCursor {
    /// Stands for the way in which the slots were shared out when the scan began.
    layout: Option<u64>,
    /// The primary being walked, by its place in the order of slots.
    shard: usize,
    /// The server that gave `position`, which means nothing to any other.
    server: Option<String>,
    /// The cursor of `SCAN`.
    position: u64,
    restarts: u8,
    /// Wanted records that the last page had no room for.
    unread: Vec<[u8; 32]>,
    is_walked: bool,
}

impl ScanCursor {
    fn decode(bytes: Option<&[u8]>) -> Result<Self, StoreError> {
        match bytes.map(postcard::take_from_bytes) {
            None => Ok(Self::default()),
            Some(Ok((cursor, []))) => Ok(cursor),
            Some(_) => Err(foreign()),
        }
    }

    /// Gives `None` once nothing is left.
    fn encode(&self) -> Result<Option<Bytes>, StoreError> {
        if self.is_walked && self.unread.is_empty() {
            return Ok(None);
        }
        postcard::to_stdvec(self).map(|bytes| Some(bytes.into())).map_err(|_| foreign())
    }

    /// Goes back to the first primary if slots have moved, since records can have moved behind it.
    fn follow_layout(&mut self, layout: u64) -> Result<(), StoreError> {
        if self.layout.replace(layout).is_some_and(|earlier| earlier != layout) {
            self.shard = 0;
            self.restart()?;
        }
        Ok(())
    }

    /// Takes in that `server` answered with `next`. If another gave the position, it starts over.
    fn advance(&mut self, server: String, next: u64, shards: usize) -> Result<(), StoreError> {
        if self.server.as_ref().is_some_and(|earlier| *earlier != server) {
            return self.restart();
        }
        (self.position, self.server) = (next, (next != 0).then_some(server));
        if next == 0 {
            self.shard += 1;
            self.is_walked = self.shard >= shards;
        }
        Ok(())
    }

    fn restart(&mut self) -> Result<(), StoreError> {
        if self.restarts >= RESTARTS {
            return Err(refused("the Redis servers keep changing under the scan; start it again"));
        }
        (self.position, self.server, self.restarts) = (0, None, self.restarts + 1);
        Ok(())
    }
}

fn foreign() -> StoreError {
    refused("the cursor does not come from a scan of this Redis store")
}
