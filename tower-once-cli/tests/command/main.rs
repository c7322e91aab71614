//! The command as an operator runs it: a process, against real stores.

mod changes;
mod reading;
mod site;
mod stores;
mod story;
mod terminal;
