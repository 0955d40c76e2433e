//! `lanefuse chat`.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use clap::Args;
use lanefuse_engine::Error;
use lanefuse_engine::generate::{Event, Finish, Request, SamplingSettings, Scheduler, Timings};
use lanefuse_engine::loader::CacheBudget;
use lanefuse_engine::reply::{Parser, Part, Shape};
use lanefuse_engine::text::{Conversation, Message, Role, Thinking, Tokenizer};
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};
use serde_json::{Value, json};
use signal_hook::consts::SIGINT;

use super::generate::models::ModelFlags;
use crate::global::Global;
use crate::output;
use crate::sampling::SamplingFlags;

const HELP: &str = "Ctrl-C stops a reply, /clear starts again, /help shows this, and Ctrl-D, /exit or /bye quits";

#[derive(Args)]
pub struct Chat {
    /// The system prompt
    #[arg(long, alias = "system-prompt", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in a reply [default: until the context is full]
    #[arg(short, long = "n-predict")]
    n: Option<usize>,
    /// The most tokens in a conversation; 0 for the model's own limit [default: that, up to 16384]
    #[arg(long, short, value_name = "N")]
    ctx_size: Option<usize>,
    #[command(flatten)]
    models: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Chat {
    pub fn run(self, global: &Global) -> Result<()> {
        self.sampling.check()?;
        let opened = self.models.open(global)?;
        opened.tokenizer.template()?;
        let mut session = Session {
            tokenizer: &opened.tokenizer,
            sampling: self.sampling.settings(&opened.models.folder)?,
            max_tokens: self.n.unwrap_or(usize::MAX),
            conversation: Vec::from_iter(self.system.map(|text| Message::new(Role::System, text))).into(),
            turns: global.json.then(Vec::new),
            interrupted: Arc::default(),
        };
        let budget = CacheBudget::for_chat(self.ctx_size, opened.config());
        opened.run(budget, |scheduler| session.converse(scheduler))?;
        session.turns.map_or(Ok(()), |turns| global.report(&turns, String::new))
    }
}

struct Session<'a> {
    tokenizer: &'a Tokenizer,
    sampling: SamplingSettings,
    max_tokens: usize,
    conversation: Conversation,
    /// With `--json`, replies are collected here in place of being printed.
    turns: Option<Vec<Value>>,
    interrupted: Arc<AtomicBool>,
}

impl Session<'_> {
    fn converse(&mut self, scheduler: &mut Scheduler) -> Result<()> {
        let is_interactive = io::stdin().is_terminal();
        if is_interactive {
            signal_hook::flag::register(SIGINT, self.interrupted.clone())?;
            tracing::info!("{HELP}");
        }
        let prompt = if is_interactive && self.turns.is_none() { "> " } else { "" };
        let mut editor = DefaultEditor::with_config(Config::builder().auto_add_history(true).build())?;
        loop {
            let line = match editor.readline(prompt) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => bail!("cannot read a line of UTF-8 from standard input: {error}"),
            };
            match line.trim_start_matches('\u{feff}').trim() {
                "" => {}
                "/exit" | "/bye" | "/quit" => return Ok(()),
                "/help" | "/?" => tracing::info!("{HELP}"),
                "/clear" => self.conversation.messages.retain(|message| message.role == Role::System),
                text => {
                    let before = self.conversation.clone();
                    match self.answer(scheduler, text) {
                        Err(error) if is_interactive => {
                            tracing::error!("{error:#}");
                            self.conversation = before;
                        }
                        answered => answered?,
                    }
                }
            }
        }
    }

    fn answer(&mut self, scheduler: &mut Scheduler, text: &str) -> Result<()> {
        self.conversation.messages.push(Message::new(Role::User, text));
        let template = self.tokenizer.template()?;
        let prompt = template.render_history(&self.conversation, true)?;
        let mut parser = Parser::new(&Shape { thinking: Thinking::after(&prompt, template), ..Shape::default() });
        let request = Request::new(self.tokenizer.encode_rendered(&prompt)?, self.max_tokens, self.sampling.sampler()?);
        let id = match scheduler.submit(request) {
            Err(Error::PromptTooLong { tokens, context }) => bail!(
                "the conversation would have {tokens} tokens, and the context holds {context}; start again with \
                 /clear, or raise --ctx-size"
            ),
            submitted => submitted?,
        };

        let mut reply = Message::new(Role::Assistant, "");
        self.interrupted.store(false, Ordering::Relaxed);
        let (timings, note) = 'reply: loop {
            if self.interrupted.load(Ordering::Relaxed) {
                break (scheduler.cancel(id).unwrap_or_default(), ", stopped");
            }
            for (_, event) in scheduler.step() {
                match event {
                    Event::Token(token) => {
                        parser.push(&token.text).into_iter().try_for_each(|part| self.show(part, &mut reply))?
                    }
                    Event::Done(outcome) if outcome.finish == Finish::Context => {
                        break 'reply (outcome.timings, ", and the context is full");
                    }
                    Event::Done(outcome) => break 'reply (outcome.timings, ""),
                    Event::Failed(error) => return Err(error.into()),
                }
            }
        };
        parser.finish().map_or(Ok(()), |part| self.show(part, &mut reply))?;
        self.close(text, &reply, &timings, note)?;
        self.conversation.messages.push(reply);
        Ok(())
    }

    /// Thoughts are dim on a terminal, and are left out elsewhere.
    fn show(&self, part: Part, reply: &mut Message) -> Result<()> {
        let shows_thoughts = io::stdout().is_terminal();
        // A model's text must not be able to command the terminal.
        let printable = |text: &str| text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "");
        let shown = match part {
            Part::Reasoning(text) => {
                reply.reasoning_content.get_or_insert_default().push_str(&text);
                if shows_thoughts { format!("\x1b[2m{}\x1b[0m", printable(&text)) } else { String::new() }
            }
            Part::Content(text) | Part::Call(text) | Part::Arguments(text) => {
                let follows_thoughts = shows_thoughts && reply.reasoning_content.is_some() && reply.content.is_empty();
                reply.content += &text;
                format!("{}{}", if follows_thoughts { "\n\n" } else { "" }, printable(&text))
            }
        };
        if self.turns.is_some() { Ok(()) } else { output::print(&shown) }
    }

    fn close(&mut self, prompt: &str, reply: &Message, timings: &Timings, note: &str) -> Result<()> {
        if let Some(turns) = &mut self.turns {
            let Message { content, reasoning_content, .. } = reply;
            let timings = timings.to_json();
            turns.push(json!({"prompt": prompt, "text": content, "reasoning": reasoning_content, "timings": timings}));
            return Ok(());
        }
        output::print("\n")?;
        let Timings { predicted, prompt, cached, .. } = timings;
        let (rate, prompt_rate) = (timings.predicted_rate(), timings.prompt_rate());
        tracing::info!(
            "[{predicted} tokens at {rate:.1} tokens/s{note}; prompt: {prompt} at {prompt_rate:.1}, {cached} cached]\n"
        );
        Ok(())
    }
}
