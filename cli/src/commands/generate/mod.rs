//! `lanefuse generate`, and what `chat`, `eval` and `serve` share with it.

pub mod answers;
pub mod cache;
pub mod models;
mod rope;
mod speculation;
pub mod split;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use lanefuse_engine::data::{DataFiles, Prompter, Purpose, Question, Renaming};
use lanefuse_engine::generate::{Answering, Event, Finish, SamplingSettings, Vocabulary};
use serde_json::{Value, json};

use self::answers::AnswerFlags;
use self::models::{ModelFlags, Opened};
use crate::global::Global;
use crate::output;
use crate::sampling::SamplingFlags;

#[derive(Args)]
pub struct Generate {
    /// The text to go on from
    #[arg(long, short, allow_hyphen_values = true, required_unless_present = "prompts", conflicts_with = "prompts")]
    prompt: Option<String>,
    /// Answer each line of a .txt file, or each row of a dataset, and print JSON Lines in the same order
    #[arg(long, value_name = "FILE")]
    prompts: Vec<PathBuf>,
    /// Read that dataset's columns under other names, such as prompt=Question
    #[arg(long, value_delimiter = ',', value_name = "NAME=COLUMN", conflicts_with = "prompt")]
    columns: Vec<Renaming>,
    /// Take the prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// The system prompt; it implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Keep the answer to this JSON schema, such as '{"type": "object"}'
    #[arg(long, value_name = "SCHEMA", value_parser = |text: &str| text.parse::<Value>())]
    json_schema: Option<Value>,
    #[command(flatten)]
    answers: AnswerFlags,
    #[command(flatten)]
    models: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Generate {
    pub fn run(self, global: &Global) -> Result<()> {
        self.sampling.check()?;
        let is_schema = |schema: &Value| schema.is_object() || schema.is_boolean();
        ensure!(self.json_schema.iter().all(is_schema), "--json-schema must be a JSON object");
        let opened = self.models.open(global)?;
        let sampling = self.sampling.settings(&opened.models.folder)?;
        let prompter = Prompter {
            tokenizer: &opened.tokenizer,
            context: opened.config().max_positions,
            chat: Some(self.chat || self.system.is_some()),
            system: self.system.as_deref(),
        };
        let mut questions = match &self.prompt {
            Some(prompt) => vec![prompter.question(prompt)?],
            None => prompter.questions(&DataFiles::find_for(Purpose::Test, &self.prompts, &self.columns)?)?,
        };
        for question in &mut questions {
            question.shape.schema.clone_from(&self.json_schema);
        }
        match self.prompt {
            Some(_) => self.stream(&opened, &questions[0], sampling, global),
            None => self.answer_all(&opened, &questions, sampling, global),
        }
    }

    /// Prints the text as it comes, thoughts and all.
    fn stream(&self, opened: &Opened, question: &Question, sampling: SamplingSettings, global: &Global) -> Result<()> {
        let vocabulary = &Vocabulary::new(opened.tokenizer.clone());
        let request = Answering { vocabulary, sampling, max_tokens: self.answers.n }.request(question)?;
        let (mut tokens, mut text) = (Vec::new(), String::new());
        let outcome = opened.run(self.answers.budget(opened, std::slice::from_ref(question)), |scheduler| {
            scheduler.submit(request)?;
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
            tracing::warn!("stopping, since the model takes only {} tokens", opened.config().max_positions);
        } else if outcome.finish == Finish::Limit && self.json_schema.is_some() {
            tracing::warn!("--n-predict has cut the answer, so it may not be whole JSON");
        }
        let summary = json!({
            "prompt_tokens": question.tokens, "tokens": tokens, "text": text, "timings": outcome.timings.to_json(),
            "peak_memory_bytes": opened.models.devices.peak_bytes(),
        });
        global.report(&summary, String::new)
    }

    /// `--json` promises one value, so it gets the lines as an array.
    fn answer_all(
        &self,
        opened: &Opened,
        questions: &[Question],
        sampling: SamplingSettings,
        global: &Global,
    ) -> Result<()> {
        let mut lines = Vec::new();
        self.answers.answer(opened, questions, sampling, |question, answer| {
            let line = answer.to_json(question);
            if global.json {
                lines.push(line);
                return Ok(());
            }
            output::print(&format!("{line}\n"))
        })?;
        if global.json { global.report(&lines, String::new) } else { Ok(()) }
    }
}
