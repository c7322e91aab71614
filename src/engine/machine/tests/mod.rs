//! Every interleaving of a few runs and an operator, over the machine's own functions.
//!
//! [`scenarios`] says who takes part, and [`search`] tries every move from every state. [`world`]
//! is the store and the effects, with what must always hold of them. [`claims`], [`runs`],
//! [`steps`] and [`outsiders`] call the machine as the engine does. [`progress`] asks how each
//! state ends.
//!
//! A tick of time lapses a lease, and one more serves the grace. A read and its probe are one move,
//! and no record but a lock expires.

mod scenarios;

mod turn;
mod world;

mod claims;
mod completions;
mod outsiders;
mod runs;
mod steps;

mod progress;
mod search;

mod cases;
