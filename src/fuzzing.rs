//! What the property tests share.

use proptest::test_runner::{Config, RngSeed};

/// A fixed seed, unless the environment gives one for a long run.
pub(crate) fn config() -> Config {
    let config = Config { failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(1), ..config },
        RngSeed::Fixed(_) => config,
    }
}
