//! Random bits that are a function of a seed and a counter: the CPU's twin of `hip/random.h`, bit for bit.

#[inline(always)]
fn random_key(seed: u64) -> u64 {
    let mut key = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    key = (key ^ key >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    key = (key ^ key >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    key ^ key >> 31
}

/// Both halves of the result are fit to use.
#[inline(always)]
pub fn random_bits(seed: u64, counter: u64) -> u32 {
    let keyed = counter ^ random_key(seed);
    let mut bits = keyed as u32;
    bits = (bits ^ bits >> 17).wrapping_mul(0xed5a_d4bb).wrapping_add((keyed >> 32) as u32);
    bits = (bits ^ bits >> 11).wrapping_mul(0xac4c_1b51);
    bits = (bits ^ bits >> 15).wrapping_mul(0x3184_8bab);
    bits ^ bits >> 14
}

#[cfg(test)]
mod tests {
    use super::random_bits;

    #[test]
    fn each_bit_of_the_seed_and_the_counter_flips_each_output_bit_half_the_time() {
        for input in 0..128 {
            let (seed, flip) = if input < 64 { (1 << input, 0) } else { (0, 1 << (input - 64)) };
            let changes: Vec<_> = (0..8192).map(|at| random_bits(0, at) ^ random_bits(seed, at ^ flip)).collect();
            for output in 0..32 {
                let flipped = changes.iter().filter(|&change| change >> output & 1 == 1).count();
                assert!(flipped.abs_diff(4096) < 320, "input {input} flips output {output} {flipped} times of 8192");
            }
        }
    }
}
