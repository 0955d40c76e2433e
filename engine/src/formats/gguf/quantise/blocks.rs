//! The blocks of each quantised type that can be written. Each function appends those of one batch.
//!
//! A block holds small codes, and the f16 step that scales them. The K types have 256 weights in groups, each with a step
//! of its own that is a small multiple of the block's f16 unit. Codes are chosen last, against the steps as stored.

use half::f16;

use super::fit::{BATCH, Best, Groups, Line};
use super::grid::{Even, Grid, NonLinear, byte};
use super::lanes::Lanes;

/// `value = step * level`, with levels from -127 to 127.
#[inline(always)]
pub(super) fn q8_0(batch: &[f32; BATCH], out: &mut Vec<u8>) {
    let groups = Groups::<32, 8>::new(batch);
    let steps = (groups.extreme().map(f32::abs) / 127.0).map(stored);
    let codes = groups.codes(Even(-127.0, 127.0), Line::through_zero(steps));
    for (step, codes) in steps.0.into_iter().zip(codes.chunks(32)) {
        out.extend(half(step));
        out.extend(codes.iter().map(|code| code.wrapping_sub(127)));
    }
}

/// `value = step * (code - 16)`.
#[inline(always)]
pub(super) fn q5_0(batch: &[f32; BATCH], out: &mut Vec<u8>) {
    let (groups, grid) = (Groups::<32, 8>::new(batch), Even(-16.0, 15.0));
    let steps = groups.fit_step(grid, evenly(-14.5, -16.6, 8)).map(stored);
    for (step, codes) in steps.0.into_iter().zip(groups.codes(grid, Line::through_zero(steps)).chunks(32)) {
        out.extend(half(step));
        five_bits(codes, out);
    }
}

/// `value = step * code - offset`. A block holds the offset's negative.
#[inline(always)]
pub(super) fn q5_1(batch: &[f32; BATCH], out: &mut Vec<u8>) {
    let groups = Groups::<32, 8>::new(batch);
    let fit = groups.fit_line(31.0, f32::MAX);
    let line = Line { step: fit.step.map(stored), offset: fit.offset.map(stored) };
    for (block, codes) in groups.codes(Even(0.0, 31.0), line).chunks(32).enumerate() {
        out.extend([line.step.0[block], -line.offset.0[block]].into_iter().flat_map(half));
        five_bits(codes, out);
    }
}

/// `value = step * level`, where a code picks one of sixteen uneven levels.
#[inline(always)]
pub(super) fn iq4_nl(batch: &[f32; BATCH], out: &mut Vec<u8>) {
    let groups = Groups::<32, 8>::new(batch);
    // A step may have either sign, so the extreme value is tried around both ends of the grid.
    let reaches = evenly(-108.0, -140.0, 6).chain(evenly(96.0, 124.0, 6));
    let steps = groups.fit_step(NonLinear, reaches).map(stored);
    for (step, codes) in steps.0.into_iter().zip(groups.codes(NonLinear, Line::through_zero(steps)).chunks(32)) {
        out.extend(half(step));
        out.extend(nibbles(codes));
    }
}

/// Q4_K and Q5_K: `value = step * code - offset` in eight groups, with codes of `BITS` and 6-bit steps and offsets.
#[inline(always)]
pub(super) fn k_with_offsets<const BITS: u32>(batch: &[f32; BATCH], out: &mut Vec<u8>) {
    let (groups, top, sixes) = (Groups::<32, 8>::new(batch), ((1 << BITS) - 1) as f32, Even(0.0, 63.0));
    let (grid, fit) = (Even(0.0, top), groups.fit_line(top, 0.0));
    let (step_unit, offset_unit) = (unit(fit.step, 63.0), unit(fit.offset, 63.0));
    // The nearest multiples of the units are not always the best pair, so their neighbours are tried too.
    let mut best = Best::new(fit);
    for step_change in [0.0, -1.0, 1.0] {
        let step = sixes.nearest(fit.step * step_unit.inverse() + step_change) * step_unit;
        // This offset keeps the middle of the grid where the fit has it.
        let centred = fit.offset + (step - fit.step) * (top / 2.0);
        for offset_change in [0.0, -1.0, 1.0] {
            let offset = sixes.nearest(centred * offset_unit.inverse() + offset_change) * offset_unit;
            best.offer(groups.error(grid, Line { step, offset }), Line { step, offset });
        }
    }
    out.extend([step_unit.0[0], offset_unit.0[0]].into_iter().flat_map(half));
    let (steps, offsets) = (multiples(best.line.step, step_unit), multiples(best.line.offset, offset_unit));
    // The first four of each take six bits of a byte. The other four fill the bits that are left, and four more bytes.
    for sixes in [steps, offsets] {
        out.extend((0..4).map(|i| sixes[i] | (sixes[i + 4] >> 4) << 6));
    }
    out.extend((4..8).map(|i| steps[i] & 15 | offsets[i] << 4));

    let codes = groups.codes(grid, best.line);
    if BITS == 5 {
        out.extend((0..32).map(|i| (0..8).map(|group| (codes[32 * group + i] >> 4) << group).sum::<u8>()));
    }
    codes.chunks(64).for_each(|codes| out.extend(nibbles(codes)));
}

/// `value = step * (code - 32)` in sixteen groups, with signed 8-bit steps.
#[inline(always)]
pub(super) fn q6_k(batch: &[f32; BATCH], out: &mut Vec<u8>) {
    let (groups, grid) = (Groups::<16, 16>::new(batch), Even(-32.0, 31.0));
    let fit = groups.fit_step(grid, evenly(-26.0, -32.5, 16));
    let (unit, mut best) = (unit(fit, -128.0), Best::new(Line::through_zero(fit)));
    for change in [0.0, -1.0, 1.0] {
        let line = Line::through_zero(Even(-128.0, 127.0).nearest(fit * unit.inverse() + change) * unit);
        best.offer(groups.error(grid, line), line);
    }
    let codes = groups.codes(grid, best.line);
    codes.chunks(128).for_each(|codes| out.extend(nibbles(codes)));
    for codes in codes.chunks(128) {
        out.extend((0..32).map(|i| (0..4).map(|part| (codes[32 * part + i] >> 4) << (2 * part)).sum::<u8>()));
    }
    out.extend(multiples(best.line.step, unit));
    out.extend(half(unit.0[0]));
}

/// `count` numbers at equal distances, from `first` to `last`.
#[inline(always)]
fn evenly(first: f32, last: f32, count: u8) -> impl Iterator<Item = f32> {
    (0..count).map(move |index| first + (last - first) * f32::from(index) / f32::from(count - 1))
}

/// In every lane, the f16 of which the value of the largest magnitude is `multiple` times.
#[inline(always)]
fn unit<const COUNT: usize>(values: Lanes<COUNT>, multiple: f32) -> Lanes<COUNT> {
    let extreme = values.0.into_iter().fold(0f32, |most, value| if value.abs() > most.abs() { value } else { most });
    Lanes::all(stored(extreme / multiple))
}

/// How many times `unit` each of `values` is.
#[inline(always)]
fn multiples<const COUNT: usize>(values: Lanes<COUNT>, unit: Lanes<COUNT>) -> [u8; COUNT] {
    (values * unit.inverse()).0.map(byte)
}

/// What a reader will see of `value`: the nearest finite f16.
#[inline(always)]
fn stored(value: f32) -> f32 {
    let limit = f16::MAX.to_f32_const();
    f16::from_f32_const(value.clamp(-limit, limit)).to_f32_const()
}

#[inline(always)]
fn half(value: f32) -> [u8; 2] {
    f16::from_f32_const(value).to_le_bytes()
}

/// Appends 32 codes: first the fifth bit of each, then their [`nibbles`].
#[inline(always)]
fn five_bits(codes: &[u8], out: &mut Vec<u8>) {
    out.extend((0..32).map(|i| u32::from(codes[i] >> 4) << i).sum::<u32>().to_le_bytes());
    out.extend(nibbles(codes));
}

/// The low four bits of each code: the first half in the low nibbles, the second in the high ones.
#[inline(always)]
fn nibbles(codes: &[u8]) -> impl Iterator<Item = u8> {
    let (first, second) = codes.split_at(codes.len() / 2);
    first.iter().zip(second).map(|(low, high)| low & 15 | high << 4)
}
