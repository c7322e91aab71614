//! Behaviour that is the same on every store, tested on the memory store and a paused clock.

mod bad_input;
mod bodies;
mod browsers;
mod budget;
mod cookies;
mod effects;
mod field_order;
mod hosts;
mod identity;
mod keyless;
mod keys;
mod lock_errors;
mod locks;
mod lookup;
mod matching;
mod on_reject;
mod outcomes;
mod recovery;
mod relays;
mod runtimes;
mod services;
mod settings;
mod store_faults;
mod tenants;
mod tokens;
mod waiting;
