//! Reads rows as prompts for a model to answer, each with the reply that its row expects.

use std::path::Path;

use serde_json::{Value, json};

use super::DataFiles;
use super::labels::Labeller;
use super::row::Row;
use super::source::Record;
use crate::error::Position;
use crate::formats::json::present;
use crate::reply::{CallFormat, Calls, Shape, Tool};
use crate::text::{Conversation, Message, Role, Thinking, Tokenizer};
use crate::{Error, Result, Setting};

/// What a row without a reply may say about replies, which does not change its prompt.
const OF_REPLIES: [&str; 5] = ["chosen", "rejected", "label", "kto_tag", "weight"];

/// A prompt that is ready for the model.
pub struct Question {
    /// The plain text, or the last turn of the conversation, to show beside the answer.
    pub text: String,
    /// The whole prompt.
    pub tokens: Vec<u32>,
    /// What the answer may hold.
    pub shape: Shape,
    /// The reply that ends its row.
    pub expected: Option<Message>,
}

/// How texts become prompts.
#[derive(Clone, Copy)]
pub struct Prompter<'a> {
    /// The model's.
    pub tokenizer: &'a Tokenizer,
    /// A prompt must have fewer tokens than this.
    pub context: usize,
    /// Whether a prompt that is a string goes through the chat template, or `None` to decide as training does.
    pub chat: Option<bool>,
    /// The system prompt of every conversation.
    pub system: Option<&'a str>,
}

impl Prompter<'_> {
    /// For one text.
    pub fn question(&self, text: &str) -> Result<Question> {
        if self.chat == Some(true) {
            self.of_conversation(vec![Message::new(Role::User, text)].into())
        } else {
            self.of_text(text)
        }
    }

    /// One for each row of `files`, and for each line of a plain text that is not blank.
    pub fn questions(&self, files: &DataFiles) -> Result<Vec<Question>> {
        let (labeller, mut questions) = (Labeller::new(self.tokenizer, None), Vec::new());
        for path in files.paths() {
            let before = questions.len();
            if let Some(text) = files.plain_text(path)? {
                for (line, text) in (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty()) {
                    questions.push(placed(self.question(text), path, Position { row: line, line: Some(line) })?);
                }
            } else {
                let of_row = |record: &Record| placed(self.of_row(&record.value, &labeller), path, record.position);
                files.map_rows(path, of_row, |question| questions.push(question))?;
            }
            if questions.len() == before {
                return Err(Error::file(path, "has no prompts"));
            }
        }
        Ok(questions)
    }

    fn of_row(&self, row: &Value, labeller: &Labeller) -> Result<Question> {
        let (completed, has_reply) = with_reply(row);
        let (row, _) = Row::parse(&completed).map_err(Error::Setting)?;
        let is_chat = |conversation: &Conversation| match self.chat {
            // Only a template can write a system prompt or tools.
            Some(chat) => chat || conversation.messages[0].role == Role::System || !conversation.tools.is_empty(),
            None => labeller.chat_of(&row).is_some(),
        };
        let question = match &row {
            Row::Completion { prompt, completion, chat } if !is_chat(&chat.conversation) => {
                Question { expected: Some(Message::new(Role::Assistant, completion)), ..self.of_text(prompt)? }
            }
            Row::Chat(chat) | Row::Completion { chat, .. } => self.of_conversation(chat.conversation.clone())?,
            Row::Text(text) => self.question(text)?,
        };
        Ok(Question { expected: question.expected.filter(|_| has_reply), ..question })
    }

    fn of_text(&self, text: &str) -> Result<Question> {
        self.checked(text.into(), self.tokenizer.encode(text)?, Shape::default())
    }

    fn of_conversation(&self, mut conversation: Conversation) -> Result<Question> {
        let messages = &mut conversation.messages;
        let expected = messages.pop_if(|last| last.role == Role::Assistant);
        let text =
            messages.last().ok_or_else(|| Error::Setting("there is nothing to reply to".into()))?.content.clone();
        match self.system {
            Some(_) if messages[0].role == Role::System => {
                return Err(Error::Setting(format!(
                    "the row has a system prompt, and so has {}; keep one",
                    Setting("system")
                )));
            }
            Some(system) => messages.insert(0, Message::new(Role::System, system)),
            None => {}
        }
        let template = self.tokenizer.template()?;
        let template =
            &template.for_tools().filter(|_| !conversation.tools.is_empty()).unwrap_or_else(|| template.clone());
        let tools = Vec::from_iter(conversation.tools.iter().map(Tool::of));
        let format = (!tools.is_empty()).then(|| CallFormat::of(template)).transpose()?;
        let calls = format.map(|format| Calls { format, tools, required: false, parallel: true });
        let prompt = template.render_history(&conversation, true)?;
        let shape = Shape { thinking: Thinking::after(&prompt, template), calls, schema: None };
        Ok(Question { expected, ..self.checked(text, self.tokenizer.encode_rendered(&prompt)?, shape)? })
    }

    fn checked(&self, text: String, tokens: Vec<u32>, shape: Shape) -> Result<Question> {
        let (length, limit) = (tokens.len(), self.context);
        if length >= limit {
            return Err(Error::Setting(format!("the prompt has {length} tokens, and the model takes {limit} in all")));
        }
        Ok(Question { text, tokens, shape, expected: None })
    }
}

fn placed(question: Result<Question>, path: &Path, position: Position) -> Result<Question> {
    question.map_err(|cause| position.error(path, cause.to_string()))
}

/// `row` with an empty reply if its layout lacks one, and whether it had its own. A string stands for a prompt.
fn with_reply(row: &Value) -> (Value, bool) {
    let mut row = if row.is_string() { json!({"prompt": row}) } else { row.clone() };
    let Some(members) = row.as_object_mut() else { return (row, true) };
    let has = |key: &str| present(members, key).is_some();
    let is_whole = has("messages") || has("conversations");
    let layout = [("prompt", "completion"), ("instruction", "output")].into_iter().find(|(prompt, _)| has(prompt));
    let Some((_, reply)) = layout.filter(|(_, reply)| !is_whole && !has(reply)) else { return (row, true) };
    members.retain(|name, _| !OF_REPLIES.contains(&name.as_str()));
    members.insert(reply.into(), "".into());
    (row, false)
}
