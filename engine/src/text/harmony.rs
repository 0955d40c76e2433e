//! Harmony, the format of gpt-oss, and the conversations that its templates take. A reply is a series of messages, each
//! with a header that names its channel:
//!
//! ```text
//! <|start|>assistant<|channel|>analysis<|message|>They greet me.<|end|>
//! <|start|>assistant<|channel|>final<|message|>Hello.<|return|>
//! ```

use serde_json::Value;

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
/// text, thoughts and a call, and they reject a tool without a description. The earliest want one for each argument too.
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
    for function in tools.iter_mut().filter_map(|tool| tool.get_mut("function")) {
        describe(function);
        let arguments = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
        arguments.into_iter().flat_map(|arguments| arguments.values_mut()).for_each(describe);
    }
    Conversation { messages, tools }
}

fn describe(schema: &mut Value) {
    if schema.is_object() && schema["description"].is_null() {
        schema["description"] = "".into();
    }
}

/// How a template that released files hold goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// Unsloth's writes an earlier answer that has thoughts into the analysis channel.
    Unsloths,
    /// The earliest write an answer without thoughts in no channel, and take a call's thoughts only from its text.
    Earliest,
}

impl Fault {
    pub(super) fn of(template: &ChatTemplate) -> Option<Self> {
        if !template.is_harmony() {
            return None;
        }
        let [question, answer, thought, _] = PROBES;
        let writes_answer = |thought: Option<&str>| {
            let answered =
                Message { reasoning_content: thought.map(String::from), ..Message::new(Role::Assistant, answer) };
            let messages = vec![Message::new(Role::User, question), answered, Message::new(Role::User, question)];
            template.render_prompt(&messages.into()).is_ok_and(|text| text.contains(&[FINAL, answer].concat()))
        };
        match (writes_answer(Some(thought)), writes_answer(None)) {
            (true, false) => Some(Self::Earliest),
            (false, true) => Some(Self::Unsloths),
            _ => None,
        }
    }
}

/// `conversation` with its thoughts where they do no harm, if `template` has a [`Fault`].
pub(super) fn for_faulty_template(
    template: &ChatTemplate,
    conversation: &Conversation,
    add_generation_prompt: bool,
) -> Option<Conversation> {
    let is_earliest = template.traits().harmony_fault? == Fault::Earliest;
    let [_, _, thought, _] = PROBES;
    let mut changed = fitted(conversation);
    let mut is_answered = false;
    for (later, message) in changed.messages.iter_mut().rev().enumerate().filter(|(_, of)| of.role == Role::Assistant) {
        if message.tool_calls.is_empty() {
            is_answered = true;
            if later > 0 || add_generation_prompt {
                // The template only tests whether these thoughts are there.
                message.reasoning_content = is_earliest.then(|| thought.into());
            }
        } else if is_earliest {
            let before = message.reasoning_content.take().unwrap_or(std::mem::take(&mut message.content));
            message.content = if is_answered { String::new() } else { before };
        }
    }
    Some(changed)
}

/// What the model writes for `reply`, which makes at most one call. Once later turns follow, the templates drop its
/// thoughts, and end an answer with a token that does not end a reply. Some end even the last reply so.
pub(crate) fn reply_text(template: &ChatTemplate, reply: &Message) -> Result<String> {
    let text = template.render_history(&vec![Message::new(Role::User, PROBES[0]), reply.clone()].into(), false)?;
    let written = text.split_once(PROBES[0]).and_then(|(_, rest)| rest.split_once(ASSISTANT));
    let unended = |written| STOPS.into_iter().chain([END]).find_map(|end| str::strip_suffix(written, end));
    let Some(body) = written.and_then(|(_, written)| unended(written.trim_end())) else {
        return Err(Error::Template(format!(
            "the model's chat template does not end a last reply with {}; use a newer template",
            STOPS.join(" or ")
        )));
    };
    let stop = STOPS[usize::from(!reply.tool_calls.is_empty())];
    // The earliest templates name no channel for an answer without thoughts.
    Ok(body.strip_prefix(MESSAGE).map_or_else(|| [body, stop].concat(), |answer| [FINAL, answer, stop].concat()))
}
