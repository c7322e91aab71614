//! The layer under more load than it can serve.

fn main() {}
