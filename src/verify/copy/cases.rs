//! A copy's reference is its source, rounded.

use crate::random::Random;
use crate::verify::{Case, Check, Suite, round_to};
use crate::{DType, Result, Tensor};

pub fn cases(suite: Suite) -> Vec<Case> {
    let mut cases = Vec::new();
    for from in [DType::BF16, DType::F16, DType::F32, DType::U32, DType::U8] {
        let targets = if from.is_float() { &DType::FLOATS[..] } else { &[from] };
        for (&to, wide) in targets.iter().flat_map(|to| [(to, false), (to, true)]) {
            let shape = match suite {
                Suite::Small => [2, 3, 16],
                Suite::Large => [64, 33, 1024],
                Suite::Random(seed) => {
                    let mut random = Random::new(seed);
                    [random.range(1..5), random.range(1..40), 8 * random.range(1..9)]
                }
            };
            let name = format!("copy {from} to {to} {shape:?}{}", if wide { "" } else { ", transposing" });
            cases.push(Case::new(name, move |check| copy(check, from, to, shape, wide)));
        }
    }
    cases
}

fn copy(check: &mut Check, from: DType, to: DType, [a, b, c]: [usize; 3], wide: bool) -> Result<()> {
    // Every other block of a larger tensor, or a transposed view.
    let view = |whole: Tensor| if wide { whole.narrow(1, b, b) } else { whole.t() };
    let stored = if wide { [a, 2 * b, c] } else { [a, c, b] };
    let source = view(Tensor::empty(check.device, from, &stored)?)?;
    let destination = Tensor::empty(check.device, to, &[a, b, c])?;
    if !from.is_float() {
        let bytes: Vec<u8> = (0..source.bytes()).map(|_| check.random.range(0..256) as u8).collect();
        let mut copied = vec![0; bytes.len()];
        source.write_bytes(&bytes)?;
        destination.copy_from(&source)?;
        destination.read_bytes(&mut copied)?;
        check.that("the bytes are the same", copied == bytes);
        return Ok(());
    }
    let (whole, values) = check.normal(from, &stored, 1.0)?;
    destination.copy_from(&view(whole)?)?;
    let index = |i, j, k| if wide { (i * 2 * b + b + j) * c + k } else { (i * c + k) * b + j };
    let expected: Vec<_> =
        (0..a * b * c).map(|at| round_to(to, values[index(at / c / b, at / c % b, at % c)])).collect();
    check.close("the copy", &destination, &expected, 0.0)
}
