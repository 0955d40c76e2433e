//! `lanefuse generate`.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use lanefuse::internal::Sampling;
use lanefuse::{DType, Device};
use lanefuse_engine::formats::{Adapter, ModelFolder};
use lanefuse_engine::generate::{Generator, Sampler};
use lanefuse_engine::model::{Blueprint, Gradients, Lora, Model, Source};
use lanefuse_engine::text::{Conversation, Message, Role};
use serde_json::{Map, Value, json};

use crate::global::Global;
use crate::output;

#[derive(Args)]
pub struct Generate {
    /// A transformers folder, a GGUF file or a hub id
    #[arg(long, short)]
    model: PathBuf,
    /// A peft adapter's folder
    #[arg(long)]
    adapter: Option<PathBuf>,
    /// The text to go on from
    #[arg(long, short, allow_hyphen_values = true)]
    prompt: String,
    /// Take the prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// The most tokens to generate
    #[arg(short, long = "n-predict", default_value_t = 256)]
    n: usize,
    /// The type to compute in [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long, value_enum)]
    dtype: Option<Float>,
    #[command(flatten)]
    sampling: SamplingFlags,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

impl Float {
    pub fn or_default(choice: Option<Self>, device: &Device) -> DType {
        match choice {
            Some(Self::F16) => DType::F16,
            Some(Self::Bf16) => DType::BF16,
            None if device.target().is_some() => DType::BF16,
            Some(Self::F32) | None => DType::F32,
        }
    }
}

/// With llama.cpp's names and defaults, in the order in which they apply.
#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// How many of the latest tokens the penalties look at; -1 for all
    #[arg(long, default_value_t = 64, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    repeat_last_n: i64,
    /// Divides their logits; 1 for no change
    #[arg(long, default_value_t = Sampling::default().repeat_penalty)]
    repeat_penalty: f32,
    /// Is taken from a logit for each occurrence among them
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// Is taken from their logits once
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// Keep this many of the likeliest tokens; 0 for all
    #[arg(long, default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Keep the fewest that hold this much probability; 1 for all
    #[arg(long, default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// Keep those that are at least this likely, relative to the likeliest; 0 for all
    #[arg(long, default_value_t = Sampling::default().min_p)]
    min_p: f32,
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, alias = "temperature", default_value_t = Sampling::default().temperature)]
    temp: f32,
    /// Makes the draws repeatable; -1 for a new one each time
    #[arg(long, short, default_value_t = -1, allow_negative_numbers = true)]
    seed: i64,
}

impl SamplingFlags {
    pub fn sampler(&self) -> Result<Sampler> {
        let Self {
            repeat_penalty, frequency_penalty, presence_penalty, top_k, top_p, min_p, temp: temperature, ..
        } = *self;
        let settings = Sampling {
            repeat_penalty,
            frequency_penalty,
            presence_penalty,
            top_k,
            top_p,
            min_p,
            temperature,
            ..Sampling::default()
        };
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let window = usize::try_from(self.repeat_last_n).unwrap_or(usize::MAX);
        Ok(Sampler::new(settings, window, u64::try_from(self.seed).unwrap_or_else(|_| now()))?)
    }
}

impl Generate {
    pub fn run(self, global: &Global) -> Result<()> {
        let (device, mut sampler) = (global.open_device()?, self.sampling.sampler()?);
        let folder = ModelFolder::open(&self.model)?;
        let adapter = self.adapter.as_ref().map(|path| Adapter::open(path, folder.config())).transpose()?;
        let tokenizer = folder.adapted_tokenizer(adapter.as_ref())?;
        let mut tokens = if self.chat {
            tokenizer.encode_prompt(&Conversation {
                messages: vec![Message::new(Role::User, self.prompt)],
                tools: Vec::new(),
            })?
        } else {
            tokenizer.encode(&self.prompt)?
        };
        let (prompt, config, limit) = (tokens.clone(), folder.config(), folder.config().max_positions);
        ensure!(!prompt.is_empty(), "the prompt is empty, and this model has no opening token to start from");
        ensure!(prompt.len() <= limit, "the prompt has {} tokens, and the model takes {limit}", prompt.len());

        let positions = prompt.len().saturating_add(self.n).min(limit);
        let (dtype, weights, lora) =
            (Float::or_default(self.dtype, &device), folder.weights()?, adapter.as_ref().map(Lora::Saved));
        let blueprint =
            Blueprint { config, dtype, positions, source: Source::Saved(&weights), lora, gradients: Gradients::None };
        let model = Model::new(&device, blueprint)?;
        let mut generator = Generator::new(&model, positions)?;

        let (mut stream, mut text) = (tokenizer.stream(&prompt), String::new());
        let mut emit = |piece: String| {
            text += &piece;
            if global.json { Ok(()) } else { output::print(&piece) }
        };
        let (started, mut first_token) = (Instant::now(), None);
        for _ in 0..self.n {
            if tokens.len() > limit {
                tracing::warn!("stopping, since the model takes only {limit} tokens");
                break;
            }
            let token = generator.next(&tokens, &mut sampler)?;
            first_token.get_or_insert_with(|| started.elapsed());
            tokens.push(token);
            if tokenizer.stop_tokens().contains(&token) {
                break;
            }
            emit(stream.push(token)?)?;
        }
        emit(stream.finish()?)?;

        let (generated, prompt_time) = (&tokens[prompt.len()..], first_token.unwrap_or_default());
        let mut timings = Map::new();
        add_timings(&mut timings, "prompt", prompt.len(), prompt.len(), prompt_time);
        // The first token came with the prompt.
        add_timings(
            &mut timings,
            "predicted",
            generated.len(),
            generated.len().saturating_sub(1),
            started.elapsed() - prompt_time,
        );
        global.report(
            &json!({"prompt_tokens": prompt, "tokens": generated, "text": text, "timings": timings}),
            String::new,
        )
    }
}

/// In llama-server's names. `timed` of the tokens took `time`.
fn add_timings(timings: &mut Map<String, Value>, phase: &str, tokens: usize, timed: usize, time: Duration) {
    let (milliseconds, timed) = (time.as_secs_f64() * 1e3, timed as f64);
    timings.extend([
        (format!("{phase}_n"), json!(tokens)),
        (format!("{phase}_ms"), json!(milliseconds)),
        (format!("{phase}_per_token_ms"), json!(milliseconds / timed)),
        (format!("{phase}_per_second"), json!(1e3 * timed / milliseconds)),
    ]);
}
