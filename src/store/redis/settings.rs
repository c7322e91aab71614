//! The settings of one store, which all its runtimes and connections share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::store::Losses;

pub(super) struct RedisSettings {
    pub(super) response_timeout: Duration,
    /// How many replicas must confirm a claim, and how soon.
    pub(super) replica_acks: u16,
    pub(super) replica_timeout: Duration,
    pub(super) checks_eviction: bool,
    /// Absent when the journal is off.
    pub(super) losses: Option<Arc<Losses>>,
    /// Whether there is a canary and a hold. A quorum weighs each server's vote instead.
    pub(super) has_canary: bool,
    /// Whether to swap with `SET IFEQ` and no script. It is set when a server shows that it has the
    /// command, and cleared when one shows that it has not.
    pub(super) has_set_if_equal: AtomicBool,
}
