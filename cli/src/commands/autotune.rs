//! `lanefuse autotune`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use lanefuse::internal::{Finding, Tuner, Workload};
use lanefuse::{DType, Error, QuantType};
use lanefuse_engine::architecture::{AttentionShape, FeedForward, ModelConfig};
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::model::head_chunk;
use serde_json::json;

use crate::commands::bench::shapes::tensor_type;
use crate::global::{Global, Path};
use crate::values::{Float, count};

/// The numbers of sequences that a decoding step is tuned for: one for each bucket that a matvec may win.
const DECODING_ROWS: [usize; 6] = [1, 2, 4, 8, 16, 32];
/// Where the matvec hands over to the tiles, and those to one another.
const QUANTISED_ROWS: [usize; 6] = [4, 8, 16, 32, 64, 128];

#[derive(Args)]
pub struct Autotune {
    /// Tune the shapes of this transformers folder or hub id, of which only config.json is read
    #[arg(long, short, alias = "hf-repo")]
    model: Option<PathBuf>,
    /// The tokens of a training batch or a prompt; several may be given
    #[arg(long, value_delimiter = ',', default_value = "2048,512", value_parser = count(1 << 20))]
    tokens: Vec<usize>,
    /// The type to tune
    #[arg(long, value_enum, default_value_t = Float::Bf16)]
    dtype: Float,
    /// The tensor type of the quantised weights to tune with; the rows then serve every type
    #[arg(long = "type", value_name = "TYPE", default_value = "q4_k", value_parser = tensor_type)]
    quant_type: QuantType,
    /// Start no further shape after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = count(1 << 20))]
    budget: usize,
}

/// Of the activations, and of quantised weights.
type Types = (DType, QuantType);

/// What a decoder's matmuls and attention depend on.
#[derive(PartialEq)]
struct Decoder {
    hidden: usize,
    feed_forward: usize,
    vocabulary: usize,
    /// Of queries and of keys.
    heads: [usize; 2],
    head_dim: usize,
}

/// Models of about 8, 1 and 0.6 billion parameters.
const STANDARD: [Decoder; 3] = [
    Decoder { hidden: 4096, feed_forward: 14_336, vocabulary: 128_256, heads: [32, 8], head_dim: 128 },
    Decoder { hidden: 2048, feed_forward: 8192, vocabulary: 128_256, heads: [32, 8], head_dim: 64 },
    Decoder { hidden: 1024, feed_forward: 3072, vocabulary: 151_936, heads: [16, 8], head_dim: 128 },
];

impl Decoder {
    /// One for each kind of layer that has attention.
    fn of(config: &ModelConfig) -> Vec<Self> {
        let &ModelConfig { hidden, vocabulary, .. } = config;
        let mut decoders = Vec::new();
        for (mixer, feed_forward) in config.mixers.iter().zip(&config.feed_forwards) {
            let Some(&AttentionShape { heads, kv_heads, head_dim, .. }) = mixer.attention() else { continue };
            let feed_forward = match feed_forward {
                FeedForward::Dense(dense) => dense.width,
                FeedForward::Experts(experts) => {
                    experts.beside.map(|dense| dense.width).or(experts.shared_width).unwrap_or(experts.width)
                }
            };
            let decoder = Self { hidden, feed_forward, vocabulary, heads: [heads, kv_heads], head_dim };
            if !decoders.contains(&decoder) {
                decoders.push(decoder);
            }
        }
        decoders
    }

    /// The outputs and inputs of each linear layer, with q, k and v fused, and gate and up. The head is last.
    fn linears(&self) -> [[usize; 2]; 5] {
        let Self { hidden, feed_forward, vocabulary, heads: [heads, kv_heads], head_dim } = *self;
        [
            [2 * feed_forward, hidden],
            [hidden, feed_forward],
            [(heads + 2 * kv_heads) * head_dim, hidden],
            [hidden, heads * head_dim],
            [vocabulary, hidden],
        ]
    }

    fn training(&self, dtype: DType, tokens: usize) -> impl Iterator<Item = Workload> + use<> {
        let [layers @ .., head] = self.linears();
        // The head takes whole chunks, and then what is left.
        let chunk = head_chunk(self.vocabulary, dtype).min(tokens);
        let chunks = [chunk, tokens % chunk].into_iter().filter(|&tokens| tokens > 0);
        let linears = layers.map(|linear| (tokens, linear)).into_iter().chain(chunks.map(move |tokens| (tokens, head)));
        let products = linears.flat_map(|(tokens, [outputs, inputs])| {
            [("nt", [tokens, outputs, inputs]), ("nn", [tokens, inputs, outputs]), ("tn", [outputs, inputs, tokens])]
        });
        let products = products.map(move |(layout, sizes)| Workload::matmul(dtype, layout, sizes));
        Workload::attention(dtype, self.heads, self.head_dim, tokens).into_iter().chain(products)
    }

    fn decoding(&self, dtype: DType, rows: usize) -> [Workload; 5] {
        self.linears().map(|[outputs, inputs]| Workload::matmul(dtype, "nt", [rows, outputs, inputs]))
    }

    /// The layers' products with quantised weights. A width that is not whole blocks of the type has them in Q8_0, as in
    /// a file.
    fn quantised(
        &self,
        (dtype, quant_type): Types,
        rows: usize,
        transposed: bool,
    ) -> impl Iterator<Item = Workload> + use<> {
        let [layers @ .., _] = self.linears();
        layers.into_iter().filter_map(move |[outputs, inputs]| {
            let fits =
                [quant_type, QuantType::Q8_0].into_iter().find(|kind| inputs.is_multiple_of(kind.block_elements()))?;
            let sizes = if transposed { [rows, inputs, outputs] } else { [rows, outputs, inputs] };
            Some(Workload::quant_matmul(fits, dtype, transposed, sizes))
        })
    }

    /// A token, and a token with draft tokens, after a short conversation and a long one.
    fn over_the_cache(&self, dtype: DType) -> [Workload; 4] {
        [[1, 1024], [1, 16_384], [8, 1024], [8, 16_384]]
            .map(|lengths| Workload::decode_attention(dtype, self.heads, self.head_dim, lengths))
    }
}

/// What matters most comes first, in case the budget runs out.
fn workloads(decoders: &[Decoder], types @ (dtype, _): Types, tokens: &[usize]) -> Vec<Workload> {
    let decoding = |rows| decoders.iter().flat_map(move |decoder| decoder.decoding(dtype, rows));
    let training = |&tokens| decoders.iter().flat_map(move |decoder| decoder.training(dtype, tokens));
    let [one, several @ ..] = DECODING_ROWS;
    let quantised =
        |transposed| move |&rows| decoders.iter().flat_map(move |decoder| decoder.quantised(types, rows, transposed));
    let mut all =
        Vec::from_iter(decoding(one).chain(decoders.iter().flat_map(|decoder| decoder.over_the_cache(dtype))));
    all.extend(tokens.iter().flat_map(quantised(false)).chain(tokens.iter().flat_map(training)));
    all.extend(QUANTISED_ROWS.iter().flat_map(quantised(false)).chain(several.into_iter().flat_map(decoding)));
    all.extend(tokens.iter().flat_map(quantised(true)));
    all
}

impl Autotune {
    pub fn run(self, global: &Global) -> Result<()> {
        ensure!(global.path == Path::Auto, "autotune compares the variants of both paths; leave out --path");
        let decoders = match &self.model {
            Some(model) => Decoder::of(ModelFolder::open(model)?.config()),
            None => STANDARD.into(),
        };
        let workloads = workloads(&decoders, (self.dtype.into(), self.quant_type), &self.tokens);
        let device = global.open_device()?;
        let mut tuner = Tuner::new(&device, &workloads, &chrono::Local::now().date_naive().to_string())?;
        let (table, total) = (tuner.path().display().to_string(), tuner.len());
        tracing::info!("tuning {total} rows of {table}");

        let (start, mut findings) = (Instant::now(), Vec::new());
        while start.elapsed().as_secs() < self.budget as u64 {
            match tuner.next() {
                None => break,
                Some(Err(error @ Error::OutOfMemory { .. })) => tracing::warn!("skipping a shape: {error}"),
                Some(finding) => {
                    let finding = finding?;
                    log(&finding, total - tuner.len(), total);
                    findings.push(finding);
                }
            }
        }
        if tuner.len() > 0 {
            tracing::warn!("the budget ran out with {} rows to go; a larger --budget reaches them", tuner.len());
        }

        let rows = Vec::from_iter(findings.iter().map(|Finding { workloads, default, winner, microseconds, wrong }| {
            let problems = Vec::from_iter(workloads.iter().map(Workload::to_string));
            json!({ "problems": problems, "default": default, "winner": winner, "microseconds": microseconds, "wrong": wrong })
        }));
        let report = json!({ "device": device.to_string(), "table": table, "not_reached": tuner.len(), "rows": rows });
        global.report(&report, || {
            let winners = || findings.iter().filter_map(|finding| Some((finding.winner?, finding.default)));
            let changed = winners().filter(|(winner, default)| winner != default).count();
            format!("wrote {} rows to {table}; {changed} differ from the shipped table", winners().count())
        })?;
        let all_right = findings.iter().all(|finding| finding.wrong.is_empty());
        ensure!(
            all_right,
            "some variants gave wrong results, and did not win. Please report `lanefuse selftest`'s output"
        );
        Ok(())
    }
}

fn log(Finding { workloads, default, winner, microseconds, wrong }: &Finding, number: usize, total: usize) {
    let problem = workloads[0];
    for (variant, fault) in wrong {
        tracing::warn!("{problem}: {variant} differs from the reference ({fault})");
    }
    let Some(winner) = winner else { return };
    let instead =
        if winner == default { String::new() } else { format!(", not {default} {} µs", microseconds[default]) };
    tracing::info!("[{number}/{total}] {problem}: {winner} {} µs{instead}", microseconds[winner]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_gives_its_fused_shapes() {
        let shapes = Vec::from_iter(
            workloads(&STANDARD[2..], (DType::BF16, QuantType::Q4_K), &[300]).iter().map(Workload::to_string),
        );
        for wanted in [
            "matmul bf16 nt 1 x 4096 x 1024",
            "matmul bf16 nt 300 x 6144 x 1024",
            "matmul bf16 nn 300 x 2048 x 1024",
            "matmul bf16 tn 1024 x 3072 x 300",
            "quant_matmul Q4_K bf16 nt 16 x 6144 x 1024",
            "quant_matmul Q4_K bf16 nn 300 x 3072 x 1024",
            "decode_attention bf16 16/8 heads of 128, 1 x 16384 in f16",
            "attention bf16 backward 16/8 heads of 128, 300 x 300, causal",
        ] {
            assert!(shapes.iter().any(|shape| shape == wanted), "{wanted} is not among {shapes:?}");
        }
    }

    #[test]
    fn the_head_is_tuned_at_the_sizes_of_its_chunks() {
        for (tokens, wanted) in [(300, &[300][..]), (2048, &[1024]), (2100, &[1024, 52])] {
            let rows = STANDARD[2].training(DType::BF16, tokens).filter_map(|workload| match workload {
                Workload::Matmul(shape) if shape.sizes[1] == STANDARD[2].vocabulary => Some(shape.sizes[0]),
                _ => None,
            });
            assert_eq!(Vec::from_iter(rows), wanted);
        }
    }
}
