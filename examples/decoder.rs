//! Teaches a small Llama-style decoder one sentence, and samples from it: `cargo run --example decoder [DEVICE]`.
//!
//! There is no autograd. Each forward pass returns the activations that its backward pass needs.

use lanefuse::{
    Activation, AdamW, Attention, CacheType, DType, DecodeAttention, Device, Draw, Embedding, GatedActivation,
    GradientNorm, KvCache, LinearCrossEntropy, Matmul, Optimizer, Parameter, Result, RmsNorm, Rope, Sample, Sampling,
    Tensor,
};

/// A token is an ASCII character.
pub const TEXT: &str = "the quick brown fox jumps over the lazy dog";
const VOCABULARY: usize = 128;
const LAYERS: usize = 2;
const HEADS: usize = 2;
const HEAD_SIZE: usize = 16;
const WIDTH: usize = HEADS * HEAD_SIZE;
const INNER_WIDTH: usize = 64;
const EPS: f32 = 1e-5;
const STEPS: usize = 40;

/// The next number in `[0, 1)` of a linear congruential generator.
fn uniform(state: &mut u32) -> f32 {
    *state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
    (*state >> 8) as f32 / (1 << 24) as f32
}

fn empty_like(tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    Tensor::empty(tensor.device(), tensor.dtype(), shape)
}

/// Views of the equal parts that lie side by side along the second axis.
fn split<const PARTS: usize>(tensor: &Tensor) -> Result<[Tensor; PARTS]> {
    let size = tensor.shape()[1] / PARTS;
    let parts: Result<Vec<_>> = (0..PARTS).map(|part| tensor.narrow(1, part * size, size)).collect();
    Ok(parts?.try_into().expect("there is a view for each part"))
}

#[derive(Clone)]
struct Weight {
    value: Tensor,
    gradient: Tensor,
}

impl Weight {
    fn linear(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let (out, transposed) = (empty_like(x, &[x.shape()[0], self.value.shape()[0]])?, self.value.t()?);
        let product = Matmul::new(x, &transposed);
        residual.map_or(product, |residual| product.addend(residual)).run(&out)?;
        Ok(out)
    }

    /// Adds to the weight's gradient, and returns that of `x`.
    fn linear_backward(&self, x: &Tensor, out_gradient: &Tensor) -> Result<Tensor> {
        Matmul::new(&out_gradient.t()?, x).addend(&self.gradient).run(&self.gradient)?;
        let x_gradient = empty_like(x, x.shape())?;
        Matmul::new(out_gradient, &self.value).run(&x_gradient)?;
        Ok(x_gradient)
    }

    fn norm(&self, x: &Tensor) -> Result<Tensor> {
        let out = empty_like(x, x.shape())?;
        RmsNorm::new(x, &self.value, EPS).run(&out)?;
        Ok(out)
    }

    /// Adds to the gradients of the weight and of `x`.
    fn norm_backward(&self, x: &Tensor, out_gradient: &Tensor, x_gradient: &Tensor) -> Result<()> {
        RmsNorm::new(x, &self.value, EPS).backward_adding(out_gradient, x_gradient, Some(&self.gradient))
    }
}

struct Layer {
    attention_norm: Weight,
    qkv: Weight,
    attention_output: Weight,
    feed_forward_norm: Weight,
    gate_up: Weight,
    down: Weight,
}

/// What a layer's backward pass needs of its forward pass.
struct Activations {
    input: Tensor,
    /// `[tokens, 3 * HEADS, HEAD_SIZE]`, after RoPE.
    qkv: Tensor,
    attended: Tensor,
    log_sums: Tensor,
    /// The residual stream between the two sublayers.
    middle: Tensor,
    gate_up: Tensor,
    gated: Tensor,
}

/// While generating: a layer's cache, and the slots, page tables and lengths that say where the newest token lies in it.
type Cached<'a> = (&'a KvCache, [&'a Tensor; 3]);

impl Layer {
    fn forward(&self, input: Tensor, rope: Rope, cached: Option<Cached>) -> Result<(Tensor, Activations)> {
        let tokens = input.shape()[0];
        let qkv = self.qkv.linear(&self.attention_norm.norm(&input)?, None)?.unflatten(1, HEAD_SIZE)?;
        let (queries_and_keys, [queries, keys, values]) = (qkv.narrow(1, 0, 2 * HEADS)?, split(&qkv)?);
        rope.run(&queries_and_keys, &queries_and_keys)?;
        let attended = empty_like(&input, &[tokens, WIDTH])?;
        let heads = attended.unflatten(1, HEAD_SIZE)?;
        let log_sums = Tensor::empty(input.device(), DType::F32, &[HEADS, tokens])?;
        if let Some((cache, [slots, page_tables, lengths])) = cached {
            cache.write(&keys, &values, slots)?;
            DecodeAttention::new(&queries, cache, page_tables, lengths).run(&heads)?;
        } else {
            Attention::new(&queries, &keys, &values).causal(true).forward(&heads, &log_sums)?;
        }
        let middle = self.attention_output.linear(&attended, Some(&input))?;

        let gate_up = self.gate_up.linear(&self.feed_forward_norm.norm(&middle)?, None)?;
        let ([gates, ups], gated) = (split(&gate_up)?, empty_like(&input, &[tokens, INNER_WIDTH])?);
        GatedActivation::new(Activation::Silu, &gates, &ups).run(&gated)?;
        let output = self.down.linear(&gated, Some(&middle))?;
        Ok((output, Activations { input, qkv, attended, log_sums, middle, gate_up, gated }))
    }

    /// Turns `gradient` from that of the output into that of the input. The norms' outputs are computed again.
    fn backward(&self, saved: Activations, rope: Rope, gradient: &Tensor) -> Result<()> {
        let Activations { input, qkv, attended, log_sums, middle, gate_up, gated } = saved;
        let ([gates, ups], of_gated) = (split(&gate_up)?, self.down.linear_backward(&gated, gradient)?);
        // This leaves `gate_up` holding its own gradient.
        GatedActivation::new(Activation::Silu, &gates, &ups).backward(&of_gated, [&gates, &ups])?;
        let of_normed = self.gate_up.linear_backward(&self.feed_forward_norm.norm(&middle)?, &gate_up)?;
        self.feed_forward_norm.norm_backward(&middle, &of_normed, gradient)?;

        let of_heads = self.attention_output.linear_backward(&attended, gradient)?.unflatten(1, HEAD_SIZE)?;
        let ([queries, keys, values], of_qkv) = (split(&qkv)?, empty_like(&qkv, qkv.shape())?);
        let attention = Attention::new(&queries, &keys, &values).causal(true);
        attention.backward(&attended.unflatten(1, HEAD_SIZE)?, &log_sums, &of_heads, split(&of_qkv)?.each_ref())?;
        let of_queries_and_keys = of_qkv.narrow(1, 0, 2 * HEADS)?;
        rope.backward(&of_queries_and_keys, &of_queries_and_keys)?;
        let of_qkv = of_qkv.reshape(&[input.shape()[0], 3 * WIDTH])?;
        let of_normed = self.qkv.linear_backward(&self.attention_norm.norm(&input)?, &of_qkv)?;
        self.attention_norm.norm_backward(&input, &of_normed, gradient)
    }
}

/// A decoder in bf16, whose embedding is also its output head.
pub struct Decoder {
    embedding: Weight,
    layers: Vec<Layer>,
    final_norm: Weight,
    all_weights: Vec<Weight>,
    rope_table: Tensor,
}

impl Decoder {
    /// Matrices start as small random numbers, and the norms' weights as ones.
    pub fn new(device: &Device) -> Result<Self> {
        let (mut all_weights, mut random) = (Vec::new(), 1);
        let mut new = |shape: &[usize]| -> Result<Weight> {
            let initial = |_| if shape.len() == 1 { 1.0 } else { 0.2 * uniform(&mut random) - 0.1 };
            let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(initial).collect();
            let value = Tensor::from_slice(device, shape, &values)?.to_dtype(DType::BF16)?;
            let weight = Weight { gradient: empty_like(&value, shape)?, value };
            all_weights.push(weight.clone());
            Ok(weight)
        };
        let (embedding, final_norm, mut layers) = (new(&[VOCABULARY, WIDTH])?, new(&[WIDTH])?, Vec::new());
        for _ in 0..LAYERS {
            layers.push(Layer {
                attention_norm: new(&[WIDTH])?,
                qkv: new(&[3 * WIDTH, WIDTH])?,
                attention_output: new(&[WIDTH, WIDTH])?,
                feed_forward_norm: new(&[WIDTH])?,
                gate_up: new(&[2 * INNER_WIDTH, WIDTH])?,
                down: new(&[WIDTH, INNER_WIDTH])?,
            });
        }
        let rope_table = Rope::table(device, TEXT.len(), HEAD_SIZE, 10_000.0)?;
        Ok(Self { embedding, layers, final_norm, all_weights, rope_table })
    }

    fn upload(&self, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let values: Vec<_> = values.into_iter().map(|value| value as u32).collect();
        Tensor::from_slice(self.rope_table.device(), &[values.len()], &values)
    }

    fn embed(&self, ids: &Tensor) -> Result<Tensor> {
        let stream = empty_like(&self.embedding.value, &[ids.len(), WIDTH])?;
        Embedding::new(&self.embedding.value, ids).run(&stream)?;
        Ok(stream)
    }

    /// Trains on [`TEXT`], and returns each step's mean loss.
    pub fn train(&self) -> Result<Vec<f32>> {
        let (device, tokens) = (self.rope_table.device(), TEXT.len() - 1);
        let (text, positions) = (self.upload(TEXT.bytes().map(usize::from))?, self.upload(0..tokens)?);
        let (ids, targets) = (text.narrow(0, 0, tokens)?, text.narrow(0, 1, tokens)?);
        let rope = Rope::new(&self.rope_table, &positions);
        let for_the_mean = Tensor::from_slice(device, &[tokens], &vec![1.0 / tokens as f32; tokens])?;
        let losses = Tensor::empty(device, DType::F32, &[STEPS, tokens])?;
        let parameters: Vec<_> = self.all_weights.iter().map(|of| Parameter::new(&of.value, &of.gradient)).collect();
        let (mut optimizer, clip) = (Optimizer::new(&parameters, AdamW::new())?, GradientNorm::new(&parameters, 1.0)?);

        for step in 0..STEPS {
            self.all_weights.iter().try_for_each(|weight| weight.gradient.fill_with_zeros())?;
            let (mut stream, mut saved) = (self.embed(&ids)?, Vec::new());
            for layer in &self.layers {
                let activations;
                (stream, activations) = layer.forward(stream, rope, None)?;
                saved.push(activations);
            }
            // The head leaves `hidden` holding its own gradient.
            let (hidden, Weight { value: table, gradient: of_table }) =
                (self.final_norm.norm(&stream)?, &self.embedding);
            let head = LinearCrossEntropy::new(&hidden, table, &targets);
            head.forward_and_backward(&losses.select(0, step)?, &for_the_mean, &hidden, Some(of_table))?;

            let gradient = Tensor::zeros(device, DType::BF16, stream.shape())?;
            self.final_norm.norm_backward(&stream, &hidden, &gradient)?;
            for (layer, activations) in self.layers.iter().zip(saved).rev() {
                layer.backward(activations, rope, &gradient)?;
            }
            Embedding::new(table, &ids).backward(&gradient, of_table)?;
            clip.update()?;
            optimizer.step(0.01, Some(&clip))?;
        }
        // Nothing in the loop waits for the device; reading the losses does.
        Ok(losses.to_vec::<f32>()?.chunks(tokens).map(|step| step.iter().sum::<f32>() / tokens as f32).collect())
    }

    /// Goes on from the first character of [`TEXT`] to its length, a token at a time.
    pub fn generate(&self, settings: Sampling) -> Result<String> {
        let device = self.rope_table.device();
        let new_cache = |_| KvCache::new(device, TEXT.len(), HEADS, HEAD_SIZE, CacheType::BF16, CacheType::BF16);
        let caches = (0..LAYERS).map(new_cache).collect::<Result<Vec<_>>>()?;
        // The one sequence has all pages in order, so a token's slot is its position.
        let page_tables = &self.upload(0..caches[0].pages())?.reshape(&[1, caches[0].pages()])?;
        let ids = self.upload(TEXT.bytes().take(1).map(usize::from).chain([0; TEXT.len() - 1]))?;
        let (logits, mut random) = (Tensor::empty(device, DType::F32, &[1, VOCABULARY])?, 2);

        for position in 0..TEXT.len() - 1 {
            let (slots, lengths) = (&self.upload([position])?, &self.upload([position + 1])?);
            let (mut stream, rope) = (self.embed(&ids.narrow(0, position, 1)?)?, Rope::new(&self.rope_table, slots));
            for (layer, cache) in self.layers.iter().zip(&caches) {
                stream = layer.forward(stream, rope, Some((cache, [slots, page_tables, lengths])))?.0;
            }
            Matmul::new(&self.final_norm.norm(&stream)?, &self.embedding.value.t()?).run(&logits)?;
            Sample::new(&logits, &[Draw::new(settings, uniform(&mut random))]).run(&ids.narrow(
                0,
                position + 1,
                1,
            )?)?;
        }
        Ok(ids.to_vec::<u32>()?.into_iter().map(|id| char::from(id as u8)).collect())
    }
}

fn main() -> Result<()> {
    let decoder = Decoder::new(&Device::open(std::env::args().nth(1).as_deref().unwrap_or("auto"))?)?;
    println!("before: {:?}", decoder.generate(Sampling::default())?);
    for (step, loss) in decoder.train()?.iter().enumerate().step_by(5) {
        println!("step {step:2}: loss {loss:.3}");
    }
    println!("after: {:?}", decoder.generate(Sampling::default())?);
    Ok(())
}
