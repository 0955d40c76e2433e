//! Trains a small decoder to write a sentence, with lanefuse's attention, loss and AdamW and candle's other layers.
//!
//! `cargo run --release --example train`, with `--features cuda` for the first NVIDIA GPU.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{
    Embedding, Linear, Optimizer, ParamsAdamW, RmsNorm, VarBuilder, VarMap, embedding, linear_no_bias, rms_norm,
};
use lanefuse_candle::{AdamW, Attention, LinearCrossEntropy};

const TEXT: &str = "the quick brown fox jumps over the lazy dog.";
/// A token is an ASCII character.
const VOCABULARY: usize = 128;
const WIDTH: usize = 64;
const HEADS: usize = 2;
const LAYERS: usize = 2;
const STEPS: usize = 40;

struct Layer {
    attention_norm: RmsNorm,
    queries_keys_values: Linear,
    attention_out: Linear,
    feed_forward_norm: RmsNorm,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn new(weights: VarBuilder) -> Result<Self> {
        Ok(Self {
            attention_norm: rms_norm(WIDTH, 1e-6, weights.pp("attention_norm"))?,
            queries_keys_values: linear_no_bias(WIDTH, 3 * WIDTH, weights.pp("queries_keys_values"))?,
            attention_out: linear_no_bias(WIDTH, WIDTH, weights.pp("attention_out"))?,
            feed_forward_norm: rms_norm(WIDTH, 1e-6, weights.pp("feed_forward_norm"))?,
            up: linear_no_bias(WIDTH, 2 * WIDTH, weights.pp("up"))?,
            down: linear_no_bias(2 * WIDTH, WIDTH, weights.pp("down"))?,
        })
    }

    /// `hidden` is `[tokens, WIDTH]`. `forward_diff` is the norm that candle can differentiate.
    fn forward(&self, hidden: &Tensor) -> Result<Tensor> {
        let all = self.queries_keys_values.forward(&self.attention_norm.forward_diff(hidden)?)?;
        // Three strided views of one tensor, which attention reads where they lie.
        let parts = all.reshape(((), 3 * HEADS, WIDTH / HEADS))?.chunk(3, 1)?;
        let mixed = Attention::new(&parts[0], &parts[1], &parts[2]).causal(true).run()?;
        let hidden = (hidden + self.attention_out.forward(&mixed.flatten_from(1)?)?)?;
        let inner = self.up.forward(&self.feed_forward_norm.forward_diff(&hidden)?)?.gelu()?;
        hidden + self.down.forward(&inner)?
    }
}

struct Decoder {
    tokens: Embedding,
    positions: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
}

impl Decoder {
    fn new(weights: VarBuilder) -> Result<Self> {
        Ok(Self {
            tokens: embedding(VOCABULARY, WIDTH, weights.pp("tokens"))?,
            positions: embedding(TEXT.len(), WIDTH, weights.pp("positions"))?,
            layers: (0..LAYERS).map(|index| Layer::new(weights.pp(index))).collect::<Result<_>>()?,
            norm: rms_norm(WIDTH, 1e-6, weights.pp("norm"))?,
            head: linear_no_bias(WIDTH, VOCABULARY, weights.pp("head"))?,
        })
    }

    /// What the head reads.
    fn hidden(&self, tokens: &Tensor) -> Result<Tensor> {
        let embedded = (self.tokens.forward(tokens)? + self.positions.embeddings().narrow(0, 0, tokens.dim(0)?)?)?;
        self.norm.forward_diff(&self.layers.iter().try_fold(embedded, |hidden, layer| layer.forward(&hidden))?)
    }
}

fn main() -> Result<()> {
    let device = if cfg!(feature = "cuda") { Device::new_cuda(0)? } else { Device::Cpu };
    let variables = VarMap::new();
    let model = Decoder::new(VarBuilder::from_varmap(&variables, DType::F32, &device))?;
    let mut optimizer = AdamW::new(variables.all_vars(), ParamsAdamW { lr: 3e-3, ..ParamsAdamW::default() })?;

    let text = Tensor::from_iter(TEXT.bytes().map(u32::from), &device)?;
    let (inputs, targets) = (text.narrow(0, 0, TEXT.len() - 1)?, text.narrow(0, 1, TEXT.len() - 1)?);
    for step in 0..STEPS {
        let loss = LinearCrossEntropy::new(&model.hidden(&inputs)?, model.head.weight(), &targets).run()?.mean_all()?;
        optimizer.backward_step(&loss)?;
        if step % 5 == 0 {
            println!("step {step}: loss {:.4}", loss.to_scalar::<f32>()?);
        }
    }

    let mut written = TEXT[..1].to_string();
    while written.len() < TEXT.len() {
        let hidden = model.hidden(&Tensor::from_iter(written.bytes().map(u32::from), &device)?)?;
        let next = model.head.forward(&hidden)?.get(written.len() - 1)?.argmax(0)?.to_scalar::<u32>()?;
        written.push(char::from(next as u8));
    }
    println!("{written}");
    Ok(())
}
