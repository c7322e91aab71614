//! A provider that counts effects and lookups, and handlers whose steps are given as a script.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use axum::Router;
use http::HeaderMap;
use parking_lot::Mutex;
use tower_once::{Doubt, OnceBuilder, StepError, Steps};

use super::receipt;
use crate::kit::Handler;

/// Every effect that landed, with its id. It takes a second effect under the same id.
#[derive(Clone, Default)]
pub(super) struct Ledger {
    entries: Arc<Mutex<Vec<(String, String)>>>,
    lookups: Arc<AtomicUsize>,
    lookups_fail: Arc<AtomicBool>,
    /// Holds a run that was told to wait.
    pub(super) gate: Handler,
}

impl Ledger {
    /// Obeys an order such as `charge-hangs-after`, if it names this step and this moment.
    async fn obey(&self, order: &str, name: &str, moment: &str) -> io::Result<()> {
        match order.strip_prefix(name).and_then(|rest| rest.strip_suffix(moment)) {
            Some("-hangs-") => std::future::pending().await,
            Some("-waits-") => {
                self.gate.count(None);
                self.gate.held().await;
                Ok(())
            }
            Some("-fails-") => Err(io::ErrorKind::TimedOut.into()),
            Some("-is-refused-") => Err(io::ErrorKind::ConnectionRefused.into()),
            Some("-panics-") => panic!("as the test asked"),
            _ => Ok(()),
        }
    }

    /// Gives the entry's number, from 1.
    pub(super) async fn book(&self, name: &str, id: String, order: &str) -> io::Result<usize> {
        self.obey(order, name, "before").await?;
        self.entries.lock().push((name.to_owned(), id));
        let number = self.entries.lock().len();
        self.obey(order, name, "after").await.map(|()| number)
    }

    pub(super) async fn find(&self, id: String) -> io::Result<Option<usize>> {
        self.lookups.fetch_add(1, SeqCst);
        if self.lookups_fail.load(SeqCst) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(self.ids().iter().position(|booked| *booked == id).map(|index| index + 1))
    }

    pub(super) fn fail_lookups(&self, fail: bool) {
        self.lookups_fail.store(fail, SeqCst);
    }

    pub(super) fn lookups(&self) -> usize {
        self.lookups.load(SeqCst)
    }

    pub(super) fn names(&self) -> String {
        self.entries.lock().iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(" ")
    }

    pub(super) fn ids(&self) -> Vec<String> {
        self.entries.lock().iter().map(|(_, id)| id.clone()).collect()
    }

    pub(super) fn count(&self, name: &str) -> usize {
        self.entries.lock().iter().filter(|(booked, _)| booked == name).count()
    }

    /// Runs a step with a check for each word of `script`.
    ///
    /// `+name` is added, `-name` is retired, and `name!` has no check. `name|other` goes by the
    /// other name for a submit that has recorded it. The order `name-hangs-later` acts once the
    /// step is recorded, and `start-hangs-later` before the first step.
    pub(super) async fn follow(
        &self,
        steps: &Steps,
        script: &str,
        order: &str,
    ) -> Result<(), StepError> {
        self.obey(order, "start", "later").await.unwrap();
        for word in script.split(' ') {
            let name = word.trim_matches(['+', '-', '!']);
            let is_recorded =
                |name| steps.finished().into_iter().chain(steps.open()).any(|step| step == name);
            let name = match name.split_once('|') {
                Some((_, other)) if is_recorded(other) => other,
                Some((name, _)) => name,
                None => name,
            };
            if word.starts_with('-') {
                steps.retire(name);
                continue;
            }
            let mut step = steps.step(name).no_effect_if(is_refusal);
            if word.starts_with('+') {
                step = step.added();
            }
            if !word.ends_with('!') {
                step = step.check(|id| self.find(id));
            }
            step.run(|id| self.book(name, id, order)).await?;
            self.obey(order, name, "later").await.unwrap();
        }
        Ok(())
    }

    /// A handler that follows `script`, obeys the `x-do` header, and answers `paid`.
    pub(super) fn app<S>(&self, script: &str, once: OnceBuilder<S>) -> Router {
        let (ledger, script) = (self.clone(), script.to_owned());
        let handler = async move |steps: Steps, headers: HeaderMap| {
            let order = headers.get("x-do").map_or("", |order| order.to_str().unwrap());
            ledger.follow(&steps, &script, order).await.map(|()| "paid")
        };
        Router::new().fallback(handler).layer(once.resumable().build().unwrap())
    }

    /// Adds a reconciler that follows `script`, and answers `finished`.
    pub(super) fn finishing<S>(&self, script: &str, once: OnceBuilder<S>) -> OnceBuilder<S> {
        let (ledger, script) = (self.clone(), script.to_owned());
        once.resumable().reconcile("charges", move |doubt: Doubt| {
            let (ledger, script) = (ledger.clone(), script.clone());
            async move {
                ledger.follow(&doubt.steps(), &script, "").await?;
                Ok(receipt("finished"))
            }
        })
    }
}

pub(super) fn is_refusal(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused
}
