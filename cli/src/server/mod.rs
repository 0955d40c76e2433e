//! The HTTP server. Each protocol, such as [`openai`], has a folder. It turns a body into the one request of
//! [`generation`], and the scheduler's events into its response. The other files are what all protocols share.
//!
//! The main thread owns the device and steps the scheduler. Another thread speaks HTTP, and its pool turns bodies into
//! the scheduler's requests, so that neither a long prompt nor a large schema holds up anybody's tokens.

mod access;
mod adapters;
mod anthropic;
mod blocks;
mod body;
mod completion;
mod connections;
mod embeddings;
mod error;
mod generation;
mod lanes;
mod openai;
mod page;
mod prompts;
mod responses;
mod routes;
mod status;
mod thinking;
mod tokens;
mod upload;
mod worker;

use std::sync::{Arc, Mutex, mpsc};
use std::time::SystemTime;

use clap::ValueEnum;
use lanefuse_engine::architecture::ModelConfig;
use lanefuse_engine::generate::{Load, SamplingSettings, Vocabulary, random_seed};
use lanefuse_engine::loader::CacheBudget;
use lanefuse_engine::text::{ChatTemplate, InfillLayout, Infiller, Tokenizer};
use serde::Deserialize;
use tokio::sync::Semaphore;

pub use self::access::AccessFlags;
pub use self::adapters::Adapters;
pub use self::connections::{Timeouts, listen};
use self::embeddings::Embedder;
pub use self::embeddings::EmbeddingFlags;
use self::lanes::Lanes;
pub use self::openai::infill_layout;
pub use self::page::PageFlags;
pub use self::routes::router;
pub use self::thinking::ThinkingFlags;
use self::thinking::ThinkingSettings;
use self::upload::Uploads;
pub use self::worker::work;

const BUILD: &str = concat!("lanefuse-", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningFormat {
    /// Into `reasoning_content`
    #[value(alias = "auto")]
    #[serde(alias = "auto")]
    Deepseek,
    /// They stay in `content`
    None,
}

/// What the routes share.
pub struct Server {
    pub name: String,
    pub path: String,
    pub config: ModelConfig,
    pub adapters: Adapters,
    pub budget: CacheBudget,
    pub speculates: bool,
    pub started: u64,
    pub timeouts: Timeouts,
    pub ping_seconds: i32,
    pub uploads: Uploads,
    pub lanes: Lanes,
    pub tokenizer: Arc<Tokenizer>,
    pub vocabulary: Vocabulary,
    /// The chat template, or why there is none.
    pub template: Result<ChatTemplate, String>,
    /// What writes the prompts of `/infill`, or why there is none.
    pub infiller: Result<Infiller, String>,
    pub infill_layout: InfillLayout,
    pub embedder: Option<Embedder>,
    pub thinking: ThinkingSettings,
    pub reasoning_format: ReasoningFormat,
    pub sampling: SamplingSettings,
    pub n_predict: i64,
    /// One for each slot, and each place in the queue.
    pub places: Arc<Semaphore>,
    pub jobs: mpsc::Sender<worker::Job>,
    pub load: Mutex<Load>,
}

/// 32 hexadecimal digits.
fn random_id() -> String {
    format!("{:016x}{:016x}", random_seed(), random_seed())
}

/// In seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
