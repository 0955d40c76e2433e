//! `examples/decoder.rs`, which has the public API alone.

#[path = "../../examples/decoder.rs"]
#[expect(dead_code, reason = "the tests take the place of its `main`")]
mod example;

use example::{Decoder, TEXT};
use lanefuse::{Device, Sampling};

/// The sample also shows that decoding from the cache computes what training did.
fn assert_learns(device: &str) {
    let decoder = Decoder::new(&Device::open(device).unwrap()).unwrap();
    let losses = decoder.train().unwrap();
    // A guess among 128 tokens costs 4.85. Without attention to earlier characters, the least loss is 0.64.
    assert!(losses[0] > 4.0 && losses[losses.len() - 1] < 0.1, "{losses:?}");
    assert_eq!(decoder.generate(Sampling::default()).unwrap(), TEXT);
}

#[test]
fn it_learns_its_sentence_on_the_cpu() {
    assert_learns("cpu");
}

#[test]
fn it_learns_its_sentence_on_a_simulated_gpu() {
    assert_learns("sim:gfx1151");
}

#[test]
fn it_uses_nothing_hidden() {
    assert!(!include_str!("../../examples/decoder.rs").contains("internal"));
}
