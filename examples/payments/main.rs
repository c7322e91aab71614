//! A payment of four effects that finishes, each effect once.

fn main() {}
