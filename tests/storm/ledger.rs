//! The record of every effect, which no part of the storm deduplicates.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

const FILE: &str = "ledger";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Reserve,
    Screen,
    Charge,
    Book,
    Receipt,
    Refund,
    Release,
}

#[derive(Clone, Copy, Debug)]
pub struct Effect {
    pub submit: i64,
    pub kind: Kind,
    pub receipt: i64,
}

impl Effect {
    /// The receipt is new for every run, so that a second run gives a different success.
    pub fn new(submit: i64, kind: Kind) -> Self {
        Self { submit, kind, receipt: rand::random_range(0..10_i64.pow(15)) }
    }

    pub fn from_row((submit, kind, receipt): (i64, i64, i64)) -> Self {
        Self { submit, kind: Kind::from_number(kind), receipt }
    }
}

impl Kind {
    pub fn from_number(number: i64) -> Self {
        use Kind::*;
        [Reserve, Screen, Charge, Book, Receipt, Refund, Release][number as usize]
    }
}

/// The effects that are outside the database.
pub struct Ledger(File);

impl Ledger {
    pub fn open(directory: &Path) -> Self {
        Self(File::options().create(true).append(true).open(directory.join(FILE)).unwrap())
    }

    /// One write, which neither a kill nor another process can split: a page holds whole lines.
    pub fn append(&self, Effect { submit, kind, receipt }: Effect) {
        let line = format!("{submit:>13} {} {receipt:>15}\n", kind as i64);
        (&self.0).write_all(line.as_bytes()).unwrap();
    }

    pub fn read(directory: &Path) -> Vec<Effect> {
        let number = |text: &str| text.trim().parse().unwrap();
        let row = |line: &str| (number(&line[..13]), number(&line[13..15]), number(&line[15..]));
        let text = fs::read_to_string(directory.join(FILE)).unwrap();
        text.lines().map(row).map(Effect::from_row).collect()
    }
}

/// Gives the future of a statement that adds `$effect` to the ledger's table.
macro_rules! insert {
    (MySql, $($rest:tt)*) => { insert!("INSERT INTO ledger VALUES (?, ?, ?)", $($rest)*) };
    (Postgres, $($rest:tt)*) => { insert!("INSERT INTO ledger VALUES ($1, $2, $3)", $($rest)*) };
    ($statement:literal, $connection:expr, $effect:ident) => {
        sqlx::query($statement)
            .bind($effect.submit)
            .bind($effect.kind as i64)
            .bind($effect.receipt)
            .execute($connection)
    };
}
pub(crate) use insert;
