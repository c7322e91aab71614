//! A store that goes back to an earlier state, or loses everything, under running submits.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use http::Request;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_once::store::{
    Entry, Losses, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written,
};
use tower_once::{Attempt, Doubt, OnceLayer, RecordId, Scope};

use crate::instance::{Answer, hear};
use crate::recovery::program::{Program, handle, reconcile};
use crate::recovery::provider::{Effect, GRACE_MS, Line, Provider};
use crate::world::{History, LEASE, MAX_RUN, Mode, Process, STORE_TIMEOUT, World};

pub const MUST_OCCUR: &[&str] = &[
    "store loses everything",
    "store goes back",
    "reply outlives its server",
    "claim held",
    "success",
    "duplicate",
    "left to an operator",
    "found done",
    "found no effect",
];

const SUBMITS: usize = 6;
/// Every instance has noticed a loss this many milliseconds after it.
const NOTICE_MS: u64 = 100;
const HOLD: Duration = Duration::from_millis(400);

type Rows = HashMap<RecordId, (Bytes, Instant)>;

#[derive(Default)]
struct Server {
    rows: Rows,
    /// Rises with every loss, which breaks all connections.
    life: u64,
}

/// One instance's connection.
struct Forgetful {
    world: Arc<World>,
    server: Arc<Mutex<Server>>,
    losses: Option<Arc<Losses>>,
    /// The life of the server that it is connected to, and the end of its hold.
    connected: Mutex<(u64, Instant)>,
}

impl Forgetful {
    async fn call<T>(
        &self,
        starts_run: bool,
        apply: impl FnOnce(&mut Rows) -> T,
    ) -> Result<T, StoreError> {
        let (world, (life, held_until)) = (&self.world, *self.connected.lock());
        let has_failed_over = || self.server.lock().life != life;
        if has_failed_over() {
            return Err(StoreError::new(StoreErrorKind::Refused, "not connected"));
        }
        if starts_run && Instant::now() < held_until {
            world.note("claim held", 0);
            return Err(StoreError::new(StoreErrorKind::Refused, "held"));
        }
        let broken = || StoreError::new(StoreErrorKind::Uncertain, "the connection broke");
        sleep(world.millis(0..8)).await;
        if has_failed_over() {
            return Err(broken());
        }
        let reply = {
            let rows = &mut self.server.lock().rows;
            rows.retain(|_, (_, expires)| *expires > Instant::now());
            apply(rows)
        };
        sleep(world.millis(if world.chance(5) { 20..90 } else { 0..8 })).await;
        if has_failed_over() {
            world.note("reply outlives its server", 0);
        }
        if world.is_stormy() && world.chance(3) { Err(broken()) } else { Ok(reply) }
    }

    fn write(&self, expected: Option<Bytes>, write: Write) -> StoreFuture<'_, Written> {
        // A step's opening counts as a claim too, but its run already owns the record.
        let owner = |value: &Bytes| value.slice(..18);
        let starts_run =
            write.is_claim && expected.as_ref().map(owner) != Some(owner(&write.value));
        Box::pin(self.call(starts_run, move |rows| {
            let found = rows.get(&write.id).map(|(value, _)| value.clone());
            if found != expected {
                return found.map_or(Written::Absent, Written::Found);
            }
            rows.insert(write.id, (write.value, Instant::now() + write.ttl));
            Written::Applied
        }))
    }

    async fn reconnect(self: Arc<Self>) {
        sleep(self.world.millis(0..NOTICE_MS)).await;
        *self.connected.lock() = (self.server.lock().life, Instant::now() + HOLD);
        self.losses.iter().for_each(|losses| losses.report());
    }
}

impl Store for Forgetful {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        self.write(None, write)
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(self.call(false, move |rows| {
            rows.get(&id)
                .map(|(value, expires)| Entry::new(value.clone(), *expires - Instant::now()))
        }))
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        self.write(Some(expected), write)
    }

    fn losses(&self) -> Option<Arc<Losses>> {
        self.losses.clone()
    }
}

/// Takes snapshots, and now and then goes back to one of them.
async fn forget(world: &World, server: &Mutex<Server>, stores: &[Arc<Forgetful>]) {
    let mut snapshots = Vec::new();
    while world.is_stormy() {
        snapshots.push(server.lock().rows.clone());
        sleep(world.millis(5..80)).await;
        if world.chance(5) {
            let is_empty = world.chance(25);
            world.note(if is_empty { "store loses everything" } else { "store goes back" }, 0);
            let snapshot = &snapshots[world.roll(0..snapshots.len() as u64) as usize];
            let server = &mut *server.lock();
            server.rows = if is_empty { Rows::new() } else { snapshot.clone() };
            server.life += 1;
            stores.iter().for_each(|store| drop(tokio::spawn(Arc::clone(store).reconnect())));
        }
    }
}

fn layer(store: &Arc<Forgetful>, provider: &Arc<Provider>, program: Program) -> OnceLayer {
    let provider = Arc::clone(provider);
    let builder = OnceLayer::builder(Arc::clone(store), Scope::shared())
        .lease(LEASE)
        .max_run(MAX_RUN)
        .store_timeout(STORE_TIMEOUT)
        .grace(Duration::from_millis(GRACE_MS))
        .reconcile("charges", move |doubt: Doubt| {
            let submit = doubt.path().and_then(|path| path[1..].parse().ok()).unwrap();
            let line = Line { provider: Arc::clone(&provider), process: Process::new(0), submit };
            reconcile(program, line, doubt)
        });
    let builder = if matches!(program, Program::Steps(_)) { builder.resumable() } else { builder };
    builder.build().unwrap()
}

/// Goes on retrying on any instance, even after a success.
async fn client(provider: &Arc<Provider>, layers: &[OnceLayer], program: Program, submit: usize) {
    let world = &provider.world;
    let line = Line { provider: Arc::clone(provider), process: Process::new(0), submit };
    let mut last = Answer::Error;
    sleep(world.millis(0..1500)).await;
    for _ in 0..40 {
        let line = line.clone();
        let handler = service_fn(move |request: Request<_>| {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            handle(program, line.clone(), attempt).boxed()
        });
        let request = Request::post(format!("/{submit}")).header("idempotency-key", submit);
        let service = layers[world.roll(0..layers.len() as u64) as usize].layer(handler);
        let answer = hear(service.oneshot(request.body(Body::empty()).unwrap()));
        last = AssertUnwindSafe(answer).catch_unwind().await.unwrap_or(Answer::Error);
        sleep(world.millis(0..400)).await;
    }
    let has_steps = matches!(program, Program::Steps(_));
    let ending = match last {
        Answer::Success { .. } => "success",
        Answer::Refused("duplicate") => "duplicate",
        _ if has_steps => return world.note("left to an operator", submit),
        _ => return world.require(false, "a reconciler settles a doubt with no steps", submit),
    };
    world.note(ending, submit);
    let is_charged = provider.effects_of(submit).contains(&Effect::Charge);
    world.require(is_charged, "a success has had its effect", submit);
}

pub fn play(seed: u64) -> History {
    play_with(seed, 1 << 20)
}

fn play_with(seed: u64, journal_bytes: usize) -> History {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let world = World::in_mode(seed, Mode::Key);
        let (provider, server) = (Provider::new(&world), Arc::default());
        let program = if seed.is_multiple_of(3) {
            Program::Plain(&[Effect::Charge])
        } else {
            Program::Steps("charge")
        };
        let stores = [(); 3].map(|()| {
            Arc::new(Forgetful {
                world: Arc::clone(&world),
                server: Arc::clone(&server),
                losses: (journal_bytes > 0).then(|| Losses::new(journal_bytes)),
                connected: Mutex::new((0, Instant::now())),
            })
        });
        let layers = stores.each_ref().map(|store| layer(store, &provider, program));
        let clients = (0..SUBMITS).map(|submit| client(&provider, &layers, program, submit));
        tokio::join!(biased; forget(&world, &server, &stores), join_all(clients));
        std::mem::take(&mut *world.history.lock())
    })
}

#[test]
fn effects_happen_twice_without_the_journal() {
    let has_repeat =
        |seed: &u64| play_with(*seed, 0).violations.iter().any(|it| it.contains("twice"));
    assert!((0..20).filter(has_repeat).count() >= 5);
}
