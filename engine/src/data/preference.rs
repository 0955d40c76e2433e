//! Reads pairs of a chosen and a rejected reply, in TRL's layouts, and labels them as TRL does.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde_json::Value;

use super::labels::{Labelled, Labeller};
use super::renaming::PAIR;
use super::row::{Chat, Row, string, turns_in};
use super::source::Record;
use super::{DataFiles, Dataset, Report, columns};
use crate::formats::json::{Object, present};
use crate::text::{Role, Tokenizer};
use crate::{Error, Result, Setting};

impl Dataset {
    /// Reads the pairs of `files`. Each becomes two examples, the chosen and then the rejected one, and counts as one row.
    /// The chat template stays as it is, since a reward is measured against the model as it is.
    pub fn load_pairs(files: &DataFiles, tokenizer: &Tokenizer, max_length: usize) -> Result<Self> {
        let (labeller, template) = (Labeller::new(tokenizer, None), tokenizer.template().ok().cloned());
        let mut dataset = Self { examples: Vec::new(), report: Report::default(), template, has_changed: false };
        let mut without_template = 0;
        for path in files.paths() {
            let label = |record: &Record| {
                let refuse = |problem| record.position.error(path, problem);
                let (pair, ignored) = Pair::parse(&record.value).map_err(refuse)?;
                let labelled = pair.label(&labeller, tokenizer).map_err(|cause| refuse(cause.to_string()))?;
                Ok((labelled, ignored, pair.skips_template(&labeller)))
            };
            let before = dataset.report.clone();
            files.map_rows(path, label, |(labelled, ignored, skips_template)| {
                without_template += usize::from(skips_template);
                dataset.list_ignored(&ignored);
                dataset.push(labelled, max_length);
            })?;
            dataset.refuse_empty_file(path, &before, max_length)?;
        }
        if without_template > 0 {
            tracing::warn!(
                "pairs of strings are joined as plain text, as in TRL, so {without_template} rows skip the model's chat \
                 template. To make each prompt the user's turn, read it with {} instruction=prompt",
                Setting("columns")
            );
        }
        Ok(dataset)
    }
}

enum Pair {
    /// TRL's standard layout: each reply goes on from the prompt, without a chat template.
    Plain { prompt: String, texts: [String; 2] },
    /// Two whole conversations, in which only the replies after the prompt are to be learnt.
    Chats(Box<[Row; 2]>),
}

impl Pair {
    /// The pair, and the names of its members that were not read.
    fn parse(row: &Value) -> Result<(Self, BTreeSet<String>), String> {
        let row = row.as_object().ok_or("the row is not an object with `chosen` and `rejected`")?;
        let [chosen, rejected] = PAIR.map(|key| text_or_turns(row, key));
        let (Some(chosen), Some(rejected)) = (chosen?, rejected?) else {
            let found = Vec::from_iter(row.keys().filter(|key| present(row, key).is_some()).take(12));
            return Err(format!("the row has {found:?}, but preference training needs `chosen` and `rejected`"));
        };
        columns::refuse_meaningful(row, true)?;
        let unread =
            |read: &[&str]| BTreeSet::from_iter(columns::unread(row, &[read, &PAIR].concat()).map(String::from));
        let prompt = text_or_turns(row, "prompt")?;
        let (context, read): (_, &[&str]) = match (prompt.as_deref(), &*chosen, &*rejected) {
            (None, ..) if present(row, "instruction").is_some() => {
                (Context::Instruction, &["instruction", "input", "history"])
            }
            (None | Some(Value::String(_)), Value::String(chosen), Value::String(rejected)) => {
                return Ok((Self::plain(string(row, &["prompt"])?, [chosen, rejected])?, unread(&["prompt"])));
            }
            (Some(prompt), ..) => (Context::Prompt(prompt), &["prompt"]),
            (None, ..) => (Context::Implicit, &[]),
        };
        let mut chats = context.conversations(row, [&chosen, &rejected])?;
        let mut unread = unread(&[read, &["system", "tools", "functions"]].concat());
        chats.iter_mut().for_each(|chat| unread.append(&mut chat.unread));
        Ok((Self::Chats(chats.map(Row::Chat).into()), unread))
    }

    fn plain(prompt: Option<String>, [chosen, rejected]: [&str; 2]) -> Result<Self, String> {
        if let Some(prompt) = prompt {
            return Ok(Self::Plain { texts: [chosen, rejected].map(|reply| format!("{prompt}{reply}")), prompt });
        }
        let shared = chosen.chars().zip(rejected.chars()).take_while(|(first, second)| first == second);
        let shared = String::from_iter(shared.map(|(character, _)| character));
        // A word's token starts with the space before it.
        match shared.strip_suffix(' ').unwrap_or(&shared) {
            "" => Err(no_prompt()),
            prompt => Ok(Self::Plain { prompt: prompt.into(), texts: [chosen, rejected].map(String::from) }),
        }
    }

    /// Whether fine-tuning would have put the same prompt into the chat template.
    fn skips_template(&self, labeller: &Labeller) -> bool {
        let Self::Plain { prompt, .. } = self else { return false };
        let row = Row::Completion { prompt: prompt.clone(), completion: String::new(), chat: Chat::default() };
        labeller.chat_of(&row).is_some()
    }

    /// As in TRL, all that follows the prompt is labelled, even what the template writes after the end of the turn.
    fn label(&self, labeller: &Labeller, tokenizer: &Tokenizer) -> Result<[Labelled; 2]> {
        let label = |row: &Row| {
            <[_; 1]>::try_from(labeller.label(row)?).map(|[labelled]| labelled).map_err(|_| {
                Error::Template(
                    "the model's chat template needs a row for each reply, so each side may have only one".into(),
                )
            })
        };
        let (mut sides, prompt_tokens) = match self {
            Self::Plain { prompt, texts } => {
                let [chosen, rejected] = texts.clone().map(|text| label(&Row::Text(text)));
                let (sides, prompt) = ([chosen?, rejected?], tokenizer.encode_plain(prompt)?);
                let length = shared_length(prompt.get_ids(), &sides[0].example.tokens);
                (sides, length)
            }
            Self::Chats(rows) => {
                let sides = [label(&rows[0])?, label(&rows[1])?];
                let unlabelled = |side: &Labelled| side.example.labelled.iter().take_while(|&&label| !label).count();
                let length = unlabelled(&sides[0]).min(unlabelled(&sides[1]));
                (sides, length)
            }
        };
        let start = prompt_tokens.min(shared_length(&sides[0].example.tokens, &sides[1].example.tokens)).max(1);
        for Labelled { example, .. } in &mut sides {
            example.labelled = (0..example.tokens.len()).map(|index| index >= start).collect();
        }
        Ok(sides)
    }
}

/// Where the turns before the two replies are.
#[derive(Clone, Copy)]
enum Context<'a> {
    Prompt(&'a Value),
    /// In Alpaca's columns.
    Instruction,
    /// At the start of both.
    Implicit,
}

impl Context<'_> {
    fn conversations(self, row: &Object, replies: [&Value; 2]) -> Result<[Chat; 2], String> {
        let turns = |context: Self, side: usize| {
            let mut chat = Chat::default();
            match context {
                Self::Prompt(prompt) => chat.add("prompt", prompt, Role::User)?,
                Self::Instruction => chat.extend_with_instruction(row)?,
                Self::Implicit => {}
            }
            let prompt_turns = chat.conversation.messages.len();
            chat.add(PAIR[side], replies[side], Role::Assistant).map(|()| (chat, prompt_turns))
        };
        let ((mut chosen, mut prompt_turns), (mut rejected, _)) = (turns(self, 0)?, turns(self, 1)?);
        let (prompt, reply) = chosen.conversation.messages.split_at(prompt_turns);
        // Some datasets have a `prompt` beside two whole conversations. As a string, it may be any of their turns.
        let repeats_prompt = match self {
            Self::Prompt(Value::String(_)) => reply.first().is_some_and(|first| first.role != Role::Assistant),
            _ => reply.starts_with(prompt),
        };
        if repeats_prompt {
            ((chosen, _), (rejected, _)) = (turns(Self::Implicit, 0)?, turns(Self::Implicit, 1)?);
            let [first, second] = [&chosen, &rejected].map(|chat| &chat.conversation.messages);
            // Each keeps a turn of its own, even if they are the same.
            prompt_turns = shared_length(first, second).min(first.len().min(second.len()).saturating_sub(1));
        }
        if prompt_turns == 0 {
            return Err(no_prompt());
        }
        let finish = |mut chat: Chat| {
            let prompt = &chat.conversation.messages[..prompt_turns];
            let earlier_replies = prompt.iter().filter(|turn| turn.role == Role::Assistant).count();
            if chat.learnt[earlier_replies..].contains(&false) {
                return Err("a turn after the prompt has the `weight` 0, but all of a pair's reply counts".into());
            }
            chat.learnt[..earlier_replies].fill(false);
            chat.finish(row)
        };
        Ok([finish(chosen)?, finish(rejected)?])
    }
}

fn no_prompt() -> String {
    format!(
        "the row has no `prompt`, and `chosen` and `rejected` do not start with the same one; if another column has it, \
         name that with {}",
        Setting("columns")
    )
}

/// The row's member `key`. A table holds a list of turns as JSON inside a string, and any other string is text.
fn text_or_turns<'a>(row: &'a Object, key: &str) -> Result<Option<Cow<'a, Value>>, String> {
    let value = present(row, key);
    let turns = value.and_then(Value::as_str).map_or(Ok(None), |text| turns_in(key, text))?;
    Ok(turns.map(Cow::Owned).or(value.map(Cow::Borrowed)))
}

fn shared_length<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}
