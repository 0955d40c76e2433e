//! OpenAI's `/v1/embeddings`, and llama-server's own `/embeddings`.

use std::sync::Arc;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, ValueEnum};
use lanefuse_engine::files::{ModelFolder, Pooling};
use lanefuse_engine::generate::{Event, Readout, Request, Sampler};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Server;
use super::body::Body;
use super::completion::{off_thread, submit};
use super::error::{ApiError, JSON, Result};
use super::generation::refuse_set;
use super::prompts::Purpose;
use super::worker::Requests;

/// The most numbers in a response.
const MAX_VALUES: usize = 1 << 24;
/// What `--embd-normalize 0` scales the largest magnitude to, as in llama.cpp.
const INT16_RANGE: f64 = 32_760.0;

#[derive(Args)]
pub struct EmbeddingFlags {
    /// Answer requests for embeddings too
    #[arg(long, alias = "embedding")]
    embeddings: bool,
    /// How the tokens' states become one embedding [default: the model's own, or none]
    #[arg(long, value_enum)]
    pooling: Option<PoolingFlag>,
    /// The norm that embeddings are divided by: 2 for Euclidean, N for the N-norm, 0 for the int16 range, -1 for none
    #[arg(long, value_name = "N", default_value_t = 2, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i32).range(-1..))]
    embd_normalize: i32,
}

#[derive(Clone, Copy, ValueEnum)]
enum PoolingFlag {
    None,
    Mean,
    Cls,
    Last,
    #[value(hide = true)]
    Rank,
}

/// How the server makes embeddings.
#[derive(Clone, Copy)]
pub struct Embedder {
    pooling: Pooling,
    norm: i32,
    /// Without an output head, the model cannot generate.
    pub has_head: bool,
}

impl EmbeddingFlags {
    /// Readies `model` for embeddings, if those are asked for.
    pub fn embedder(&self, model: &mut ModelFolder) -> anyhow::Result<Option<Embedder>> {
        if !self.embeddings {
            if self.pooling.is_some() || self.embd_normalize != 2 {
                tracing::info!("--pooling and --embd-normalize have no effect without --embeddings");
            }
            return Ok(None);
        }
        let pooling = match self.pooling {
            None => model.pooling()?.unwrap_or(Pooling::None),
            Some(PoolingFlag::None) => Pooling::None,
            Some(PoolingFlag::Mean) => Pooling::Mean,
            Some(PoolingFlag::Cls) => Pooling::First,
            Some(PoolingFlag::Last) => Pooling::Last,
            Some(PoolingFlag::Rank) => anyhow::bail!("--pooling rank is not supported: there is no reranking"),
        };
        Ok(Some(Embedder { pooling, norm: self.embd_normalize, has_head: model.prepare_for_embeddings()? }))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

/// What a request says about its response.
struct Format {
    is_openai: bool,
    model: String,
    tokens: usize,
    encoding: Encoding,
    /// Of the model's states, and of an embedding.
    width: usize,
    dimensions: usize,
    /// Tokens' own embeddings are never scaled.
    norm: Option<i32>,
}

/// Answers in OpenAI's shape, or else in llama-server's.
pub async fn embed(server: Arc<Server>, request: axum::extract::Request, is_openai: bool) -> Result<Response> {
    let (format, mut events) = submit(server, request, move |server, body| prepare(&server, body, is_openai)).await?;
    let mut embeddings = Vec::new();
    while events.is_open() {
        if let (index, Event::Done(outcome)) = events.next().await? {
            embeddings.push((index, outcome.embedding));
        }
    }
    embeddings.sort_by_key(|&(index, _)| index);
    Ok(([(header::CONTENT_TYPE, JSON)], off_thread(move || format.response(embeddings)).await?).into_response())
}

fn prepare(server: &Server, body: &Body, is_openai: bool) -> Result<(Requests, Format)> {
    let Some(Embedder { pooling, norm, .. }) = server.embedder else {
        return Err(ApiError::not_supported("this server gives no embeddings; start it with --embeddings"));
    };
    if is_openai && pooling == Pooling::None {
        return Err(ApiError::invalid(
            "this route needs one embedding for each input; start the server with --pooling last or --pooling mean",
        ));
    }
    let norm = body.get("embd_normalize")?.unwrap_or(norm);
    if norm < -1 {
        return Err(ApiError::invalid(format!("`embd_normalize` is {norm}, but must be -1 or more")));
    }
    let norm = Some(norm).filter(|&norm| norm >= 0 && pooling != Pooling::None);
    let of_other_servers = json!({
        "truncate_prompt_tokens": null, "add_special_tokens": true, "image_data": [], "pooling": null,
        "normalize": norm == Some(2), "use_activation": norm == Some(2), "embed_dtype": "float32", "endianness": "native",
    });
    refuse_set(body, &of_other_servers)?;
    if !is_openai {
        refuse_set(body, &json!({"encoding_format": "float"}))?;
    }
    let (width, encoding) = (server.config.hidden, body.get("encoding_format")?.unwrap_or(Encoding::Float));
    let dimensions = body.get("dimensions")?.unwrap_or(width);
    if !(1..=width).contains(&dimensions) {
        return Err(ApiError::invalid(format!("`dimensions` is {dimensions}, but must be from 1 to {width}")));
    }
    let name = if body.value("input").is_none() && body.value("content").is_some() { "content" } else { "input" };
    let inputs = server.prompts(name, body.require(name)?, Purpose::Embedding)?;
    let tokens = inputs.iter().map(Vec::len).sum();
    let values = width * if pooling == Pooling::None { tokens } else { inputs.len() };
    if values > MAX_VALUES {
        return Err(ApiError::invalid(format!(
            "the embeddings would have {values} numbers; the limit is {MAX_VALUES}"
        )));
    }
    let model = body.get("model")?.unwrap_or_else(|| server.name.clone());
    let common = Request {
        readout: Some(Readout::Embedding(pooling)),
        reuse_cache: body.get("cache_prompt")?.unwrap_or(true),
        adapters: server.adapters.choice_of(body)?,
        ..Request::new(Vec::new(), 0, Sampler::greedy())
    };
    let requests = inputs.into_iter().map(move |prompt| Request { prompt, ..common.clone() });
    Ok((Box::new(requests), Format { is_openai, model, tokens, encoding, width, dimensions, norm }))
}

/// An item of a response. As a [`Value`], each of its numbers would take many times the memory.
#[derive(Serialize)]
struct Item {
    embedding: Embedding,
    index: usize,
    #[serde(flatten)]
    more: Value,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Embedding {
    Floats(Vec<f32>),
    Base64(String),
    Rows(Vec<Vec<f32>>),
}

impl Format {
    fn response(&self, embeddings: Vec<(usize, Vec<f32>)>) -> String {
        let items = Vec::from_iter(embeddings.into_iter().map(|(index, states)| self.item(index, &states)));
        let items = serde_json::to_string(&items).expect("its keys are strings");
        if !self.is_openai {
            return items;
        }
        let (model, usage) = (json!(self.model), json!({"prompt_tokens": self.tokens, "total_tokens": self.tokens}));
        format!(r#"{{"model":{model},"object":"list","usage":{usage},"data":{items}}}"#)
    }

    fn item(&self, index: usize, states: &[f32]) -> Item {
        let (embedding, more) = match (self.is_openai, self.encoding) {
            (false, _) => (Embedding::Rows(states.chunks(self.width).map(|row| self.scaled(row)).collect()), json!({})),
            (true, Encoding::Float) => (Embedding::Floats(self.scaled(states)), json!({"object": "embedding"})),
            (true, Encoding::Base64) => {
                let bytes = Vec::from_iter(self.scaled(states).into_iter().flat_map(f32::to_le_bytes));
                (
                    Embedding::Base64(BASE64_STANDARD.encode(bytes)),
                    json!({"object": "embedding", "encoding_format": "base64"}),
                )
            }
        };
        Item { embedding, index, more }
    }

    /// The first `dimensions` of a state, divided by their norm.
    fn scaled(&self, state: &[f32]) -> Vec<f32> {
        let values = state[..self.dimensions].iter().map(|&value| f64::from(value));
        let largest = values.clone().map(f64::abs).fold(f64::MIN_POSITIVE, f64::max);
        let norm = match self.norm {
            None => 1.0,
            Some(0) => largest / INT16_RANGE,
            // Relative to the largest, no power overflows, and their sum is at least 1 unless all are 0.
            Some(power) => {
                let sum: f64 = values.clone().map(|value| (value / largest).abs().powi(power)).sum();
                largest * sum.max(1.0).powf(1.0 / f64::from(power))
            }
        };
        values.map(|value| (value / norm) as f32).collect()
    }
}
