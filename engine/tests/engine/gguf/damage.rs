//! Files that are cut short or that lie.

use lanefuse::internal::Random;

use super::*;

#[test]
fn a_file_cut_anywhere_is_refused() {
    let (file, bytes) = (Gguf::tiny(), Gguf::tiny().bytes());
    for length in (0..100).chain((100..bytes.len()).step_by(97)).chain([bytes.len() - 1]) {
        let cause = match length {
            0..4 => "not a GGUF file",
            _ if length < file.header().len() => "cut short",
            _ => "past the end",
        };
        assert_refused(open_bytes(&bytes[..length]), &["tiny.gguf", cause]);
    }
}

#[test]
fn huge_counts_and_foreign_files_are_refused() {
    let bytes = Gguf::tiny().bytes();
    let after = |text: &str| bytes.windows(text.len()).position(|at| at == text.as_bytes()).unwrap() + text.len();
    let huge = &(1u64 << 62).to_le_bytes()[..];
    for (at, patch, part) in [
        (8, huge, "4611686018427387904 tensors"),
        (16, huge, "keys, and the limit is"),
        (24, huge, "bytes of text"),
        (after("general.architecture") + 4, huge, "\"general.architecture\""),
        (after("general.architecture"), &[13], "unknown type 13"),
        (after("tokenizer.ggml.tokens") + 8, huge, "items"),
        (after("tokenizer.ggml.tokens") + 4, &[9], "holds arrays"),
        (after("token_embd.weight"), &[255; 4], "axes"),
        (4, &[1], "version 1"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (0, b"version https://git-lfs", "git lfs pull"),
    ] {
        let mut bytes = bytes.clone();
        bytes[at..][..patch.len()].copy_from_slice(patch);
        assert_refused(open_bytes(&bytes), &["tiny.gguf", part]);
    }
}

#[test]
fn a_bad_tensor_is_refused_by_name() {
    let (file, name) = (Gguf::tiny(), "blk.1.ffn_up.weight");
    let (sizes, _, offset) = file.tensors[name].clone();
    for (changed, part) in [
        ((sizes.clone(), 99, offset), "type 99"),
        ((sizes.clone(), 34, offset), "TQ1_0"),
        ((sizes.clone(), 12, offset), "blocks of 256"),
        ((sizes.clone(), 0, offset + 4), "no multiple of 32"),
        ((sizes.clone(), 0, offset - 32), "overlaps"),
        ((sizes.clone(), 0, usize::MAX - 31), "past the end"),
        ((vec![1 << 32, 1 << 32], 0, offset), "elements, and the limit is"),
        ((vec![1 << 40, 1 << 40, 0], 0, offset), "no elements"),
        ((vec![32, 16], 0, offset), "the metadata implies [32, 16]"),
    ] {
        let mut file = file.clone();
        file.tensors.insert(name.into(), changed);
        assert_refused(file.open(), &["tiny.gguf", name, part]);
    }
}

#[test]
fn metadata_must_fit_the_tensors() {
    let file = Gguf::tiny();
    for (key, value, part) in [
        ("llama.block_count", json!(3), "\"blk.2.attn_norm.weight\" is missing"),
        ("llama.block_count", json!(1), "has no place"),
        ("llama.block_count", json!(u32::MAX), "from 1 to 4096"),
        ("llama.block_count", json!("2"), "not a whole number"),
        ("llama.block_count", json!(null), "`llama.block_count` is missing"),
        ("llama.attention.head_count", json!(0), "head_count` is 0"),
        ("llama.attention.head_count_kv", json!(3), "no multiple"),
        ("llama.rope.freq_base", json!(-1.0), "positive"),
        ("general.alignment", json!(0), "no power of two"),
        ("general.alignment", json!(1u32 << 31), "no multiple"),
        ("split.count", json!(u32::MAX), "parts"),
    ] {
        assert_refused(file.with(json!({key: value})).open(), &["tiny.gguf", part]);
    }
}

/// A short run of what `fuzz/` does.
#[test]
fn no_mutation_of_a_header_panics() {
    let (file, mut random) = (Gguf::tiny(), Random::new(1));
    let (header, original, mut opened) = (file.header().len(), file.bytes(), 0);
    let mut below = |limit: usize| random.bits() as usize % limit;
    for _ in 0..400 {
        let mut bytes = original.clone();
        for _ in 0..=below(3) {
            bytes[below(header)] = [0, 1, 9, 127, 255, below(256) as u8][below(6)];
        }
        let loaded = open_bytes(&bytes).and_then(|model| model.weights().and(model.tokenizer()));
        match loaded {
            Ok(tokenizer) => opened += usize::from(tokenizer.encode("<s> Red é").is_ok()),
            Err(error) => assert!(error.to_string().contains("tiny.gguf"), "{error}"),
        }
    }
    assert!((1..400).contains(&opened), "{opened}");
}
