//! Listing doubts among many records.

fn main() {}
