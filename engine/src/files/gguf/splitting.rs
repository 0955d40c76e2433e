//! The rules by which byte-level tokenizers split text before they merge it. llama.cpp has them built in, and a file names one.

use serde_json::Value as Json;

use crate::text::tekken::TEKKEN;

pub(super) struct SplittingRule {
    /// What `tokenizer.ggml.pre` may call it. Exports use the first.
    pub(super) names: &'static [&'static str],
    /// Each is `words` for GPT-2's expression, `digits` for single digits, or a regular expression.
    pub(super) steps: &'static [&'static str],
    /// Whether a piece that is a token is taken as it is, even if no merges lead to it.
    pub(super) ignores_merges: bool,
    /// Whether text opens with BOS, if the file does not say.
    pub(super) opens_with_bos: bool,
}

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// As [`TEKKEN`], with endings such as `'s` kept on their words, and numbers of up to three digits.
const GPT_4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const USUAL: SplittingRule = SplittingRule { names: &[], steps: &[], ignores_merges: false, opens_with_bos: false };
const RULES: &[SplittingRule] = &[
    SplittingRule { names: &["gpt-2"], steps: &["words"], ..USUAL },
    SplittingRule { names: &["smollm"], steps: &["digits", "words"], ..USUAL },
    SplittingRule { names: &["qwen2", "deepseek-r1-qwen", "megrez"], steps: &[QWEN2], ..USUAL },
    SplittingRule { names: &["qwen35"], steps: &[QWEN35], ..USUAL },
    SplittingRule {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        steps: &[LLAMA3],
        ignores_merges: true,
        opens_with_bos: true,
    },
    SplittingRule { names: &["dbrx"], steps: &[LLAMA3], ..USUAL },
    SplittingRule { names: &["gpt-4o"], steps: &[GPT_4O], ..USUAL },
    SplittingRule { names: &["tekken", "pixtral"], steps: &[TEKKEN], ignores_merges: true, opens_with_bos: true },
];

impl SplittingRule {
    pub(super) fn named(name: &str) -> Result<&'static Self, String> {
        RULES.iter().find(|rule| rule.names.contains(&name)).ok_or_else(|| {
            let known = Vec::from_iter(RULES.iter().map(|rule| rule.names[0])).join(", ");
            format!("its rule for splitting text, {name:?} in `tokenizer.ggml.pre`, is not one of: {known}")
        })
    }

    /// The rule of a `tokenizer.json` whose pre-tokenizer has `steps`, if llama.cpp has it. Of two with those steps,
    /// `ignores_merges` picks one.
    pub(super) fn of_steps(steps: &[Json], ignores_merges: bool) -> Option<&'static Self> {
        let (bytes, splits) = steps.split_last()?;
        if bytes["type"] != "ByteLevel" || bytes["add_prefix_space"] == true {
            return None;
        }
        let splits = splits.iter().map(|step| match step["type"].as_str()? {
            "Digits" if step["individual_digits"] == true => Some("digits"),
            "Split" if step["behavior"] == "Isolated" => step["pattern"]["Regex"].as_str(),
            // This drops what does not match, and the rules' expressions match all text.
            "Split" if step["behavior"] == "Removed" && step["invert"] == true => step["pattern"]["Regex"].as_str(),
            _ => None,
        });
        let mut found = splits.collect::<Option<Vec<_>>>()?;
        found.extend((bytes["use_regex"] == true).then_some("words"));
        RULES.iter().filter(|rule| rule.steps == found).min_by_key(|rule| rule.ignores_merges != ignores_merges)
    }
}
