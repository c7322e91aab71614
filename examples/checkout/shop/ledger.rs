//! What the handlers really did.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::{AsyncTypedCommands, Client};
use serde::{Deserialize, Serialize};
use tower_once::BoxError;

use super::session::Session;

/// The most runs that are kept: in memory for all visitors together, and in Redis for each visitor.
const CAPACITY: usize = 1000;
/// Longer than the layer keeps any record, so that a replayed receipt's order is always listed.
const RETENTION: Duration = Duration::from_hours(31 * 24);

/// The form that a run came through.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Counter {
    Unprotected,
    Protected,
    Wallet,
}

impl Counter {
    /// Its id in the shop's page.
    pub fn id(self) -> &'static str {
        match self {
            Self::Unprotected => "unprotected",
            Self::Protected => "protected",
            Self::Wallet => "wallet",
        }
    }

    /// Where its form is sent.
    pub fn path(self) -> &'static str {
        match self {
            Self::Unprotected => "/unprotected/orders",
            Self::Protected => "/orders",
            Self::Wallet => "/wallet",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Deed {
    /// `tea` is a place in the list of teas.
    Order {
        tea: usize,
        recipient: String,
    },
    Withdrawal,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub number: u64,
    pub deed: Deed,
    pub counter: Counter,
    /// The token of the form that it came from.
    pub token: Option<String>,
}

/// Keep the ledger where the layer keeps its records, so that a restart loses both or neither.
#[derive(Clone)]
pub enum Ledger {
    Memory(Arc<Mutex<VecDeque<(Session, Run)>>>),
    Redis(ConnectionManager),
}

impl Ledger {
    pub fn in_memory() -> Self {
        Self::Memory(Arc::default())
    }

    pub async fn in_redis(url: &str) -> Result<Self, BoxError> {
        let timeout = Some(Duration::from_secs(5));
        let config = ConnectionManagerConfig::new()
            .set_connection_timeout(timeout)
            .set_response_timeout(timeout)
            .set_number_of_retries(1);
        Ok(Self::Redis(ConnectionManager::new_with_config(Client::open(url)?, config).await?))
    }

    pub async fn record(
        &self,
        session: Session,
        counter: Counter,
        token: Option<String>,
        deed: Deed,
    ) -> Result<Run, BoxError> {
        match self {
            Self::Memory(runs) => {
                let mut runs = runs.lock();
                let number = runs.back().map_or(1, |(_, last)| last.number + 1);
                let run = Run { number, deed, counter, token };
                if runs.len() == CAPACITY {
                    runs.pop_front();
                }
                runs.push_back((session, run.clone()));
                Ok(run)
            }
            Self::Redis(redis) => {
                let (mut redis, list) = (redis.clone(), list_of(session));
                let number = redis.incr("checkout-ledger:last-number", 1).await?.try_into()?;
                let run = Run { number, deed, counter, token };
                redis::pipe()
                    .atomic()
                    .rpush(&list, serde_json::to_string(&run)?)
                    .ltrim(&list, -isize::try_from(CAPACITY)?, -1)
                    .expire(&list, RETENTION.as_secs().try_into()?)
                    .exec_async(&mut redis)
                    .await?;
                Ok(run)
            }
        }
    }

    /// One visitor's runs, oldest first.
    pub async fn runs(&self, session: Session) -> Result<Vec<Run>, BoxError> {
        match self {
            Self::Memory(runs) => {
                let runs = runs.lock();
                let own = runs.iter().filter(|(owner, _)| *owner == session);
                Ok(own.map(|(_, run)| run.clone()).collect())
            }
            Self::Redis(redis) => {
                let runs = redis.clone().lrange(list_of(session), 0, -1).await?;
                runs.iter().map(|run| Ok(serde_json::from_str(run)?)).collect()
            }
        }
    }
}

fn list_of(session: Session) -> String {
    format!("checkout-ledger:runs:{}", session.id())
}
