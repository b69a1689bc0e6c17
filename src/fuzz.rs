//! Seeded damage to a valid input, for the tests of the project's own parsers.

use proptest::{
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};

/// What means something to one of those parsers.
const PIECES: [&str; 24] = [
    "",
    "[",
    "]",
    "}",
    ": ",
    ":",
    "\n",
    "\r\n",
    " ",
    "- ",
    "--",
    "&a ",
    "*a",
    "<<: ",
    "~",
    "é",
    "0",
    "=",
    "@",
    "'",
    "\"",
    "/",
    "\u{feff}",
    "99999999999999999999",
];

/// Gives `check` copies of the text with up to three edits. `PROPTEST_CASES` sets how many, 256 by default.
pub fn text(original: &str, check: impl Fn(&[u8])) {
    let piece = prop_oneof![
        4 => prop::sample::select(PIECES.to_vec()).prop_map(Vec::from),
        1 => prop::collection::vec(any::<u8>(), 1..4),
    ];
    run(prop::collection::vec((0..=original.len(), 0..12usize, piece), 1..4), |edits| {
        let mut bytes = original.as_bytes().to_vec();
        for (at, length, piece) in edits {
            bytes.splice(at.min(bytes.len())..(at + length).min(bytes.len()), piece);
        }
        check(&bytes);
    });
}

pub fn run<S: Strategy>(inputs: S, check: impl Fn(S::Value)) {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        check(input);
        Ok(())
    });
    outcome.unwrap();
}
