//! Harmony, the format of gpt-oss, and the conversations that its templates take. A reply is a series of messages, each
//! with a header that names its channel:
//!
//! ```text
//! <|start|>assistant<|channel|>analysis<|message|>They greet me.<|end|>
//! <|start|>assistant<|channel|>final<|message|>Hello.<|return|>
//! ```

use super::history::one_call_a_turn;
use super::turns::PROBES;
use super::{ChatTemplate, Conversation, Message, Role, ThoughtFormat};
use crate::{Error, Result};

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
/// Ends a message, and not the reply.
pub(crate) const END: &str = "<|end|>";
/// These end a reply: an answer, and a call.
pub(crate) const STOPS: [&str; 2] = ["<|return|>", "<|call|>"];

/// How each of the assistant's headers starts, and so how a prompt ends.
pub(crate) const ASSISTANT: &str = "<|start|>assistant";
/// The rest of the header of an answer.
pub(super) const FINAL: &str = "<|channel|>final<|message|>";
/// The same for a preamble, which is text for the user before a call.
pub(crate) const PREAMBLE: &str = "<|channel|>commentary<|message|>";

/// `conversation` as the templates need it. Of a turn's calls they write only the first, they reject a turn that has
/// text, thoughts and a call, and they reject a tool without a description.
pub(super) fn fitted(conversation: &Conversation) -> Conversation {
    let mut messages = one_call_a_turn(conversation.messages.clone());
    for message in messages.iter_mut().filter(|message| message.role == Role::Assistant) {
        let (thought, answer) = message.thought_and_answer(ThoughtFormat::Harmony);
        let (mut thought, mut answer) = (thought.map(String::from), answer.to_string());
        if let Some(thought) = thought.as_mut().filter(|_| !message.tool_calls.is_empty() && !answer.is_empty()) {
            // The template closes the thoughts, so the text becomes the preamble that the model wrote it as.
            thought.extend([END, ASSISTANT, PREAMBLE, &std::mem::take(&mut answer)]);
        }
        (message.reasoning_content, message.content) = (thought, answer);
    }
    let mut tools = conversation.tools.clone();
    let functions = tools.iter_mut().filter_map(|tool| tool.get_mut("function"));
    for function in functions.filter(|function| function.is_object() && function["description"].is_null()) {
        function["description"] = "".into();
    }
    Conversation { messages, tools }
}

/// What the model writes for `reply`, which makes at most one call. Once later turns follow, the templates drop its
/// thoughts, and end an answer with a token that does not end a reply.
pub(crate) fn reply_text(template: &ChatTemplate, reply: &Message) -> Result<String> {
    let text = template.render(&vec![Message::new(Role::User, PROBES[0]), reply.clone()].into())?;
    let written = text.split_once(PROBES[0]).and_then(|(_, rest)| rest.split_once(ASSISTANT));
    match written.map(|(_, written)| written.trim_end()) {
        Some(written) if STOPS.iter().any(|stop| written.ends_with(stop)) => Ok(written.into()),
        _ => Err(Error::Template(format!(
            "the model's chat template does not end a last reply with {}; use a newer template",
            STOPS.join(" or ")
        ))),
    }
}
