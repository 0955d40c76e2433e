//! `lanefuse generate`, and what `chat` and `serve` share with it.

pub mod cache;
pub mod models;
mod rope;
pub mod split;

use anyhow::{Result, ensure};
use clap::Args;
use lanefuse_engine::generate::{Event, Finish, Request};
use lanefuse_engine::loader::CacheBudget;
use lanefuse_engine::text::{Message, Role};
use serde_json::json;

use self::models::ModelFlags;
use crate::global::Global;
use crate::output;
use crate::sampling::SamplingFlags;

#[derive(Args)]
pub struct Generate {
    /// The text to go on from
    #[arg(long, short, allow_hyphen_values = true)]
    prompt: String,
    /// Take the prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// The most tokens to generate
    #[arg(short, long = "n-predict", default_value_t = 256)]
    n: usize,
    #[command(flatten)]
    models: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Generate {
    pub fn run(self, global: &Global) -> Result<()> {
        self.sampling.check()?;
        let opened = self.models.open(global)?;
        let sampler = self.sampling.settings(&opened.models.folder)?.sampler()?;
        let prompt = if self.chat {
            opened.tokenizer.encode_prompt(&vec![Message::new(Role::User, self.prompt)].into())?
        } else {
            opened.tokenizer.encode(&self.prompt)?
        };
        let limit = opened.config().max_positions;
        ensure!(prompt.len() < limit, "the prompt has {} tokens, and the model takes {limit} in all", prompt.len());

        let (mut tokens, mut text) = (Vec::new(), String::new());
        let context = prompt.len().saturating_add(self.n.max(1)).min(limit);
        let outcome = opened.run(CacheBudget::once(context), |scheduler| {
            scheduler.submit(Request::new(prompt.clone(), self.n, sampler))?;
            loop {
                for (_, event) in scheduler.step() {
                    match event {
                        Event::Token(token) => {
                            if !global.json {
                                output::print(&token.text)?;
                            }
                            tokens.push(token.id);
                            text += &token.text;
                        }
                        Event::Done(outcome) => return Ok(outcome),
                        Event::Failed(error) => return Err(error.into()),
                    }
                }
            }
        })?;
        if outcome.finish == Finish::Context {
            tracing::warn!("stopping, since the model takes only {limit} tokens");
        }
        let summary = json!({
            "prompt_tokens": prompt, "tokens": tokens, "text": text, "timings": outcome.timings.to_json(),
            "peak_memory_bytes": opened.models.device.memory_use().peak,
        });
        global.report(&summary, String::new)
    }
}
