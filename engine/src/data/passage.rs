//! Splits a conversation whose chat template moves the system prompt or the tools to the user's latest turn, or, as
//! Harmony's do, writes an earlier reply otherwise than the model does.
//!
//! The text of the finished conversation then does not start with the prompts that its replies would be served with, and may
//! lack the system prompt altogether. So each reply is learnt after its own prompt.

use std::iter;
use std::ops::Range;

use serde_json::json;

use crate::text::history::one_call_a_turn;
use crate::text::turns::PROBES;
use crate::text::{ChatTemplate, Conversation, Message, Role, harmony};
use crate::{Error, Result};

/// Of all passages of one conversation. Each repeats the turns before it, so they grow with the square of its length.
const MAX_BYTES: usize = 64 << 20;

/// The text of one training row.
pub(super) struct Passage<'c> {
    pub(super) text: String,
    /// The replies in it that are learnt.
    pub(super) replies: Vec<Reply<'c>>,
}

pub(super) struct Reply<'c> {
    /// Its bytes in the passage.
    pub(super) span: Range<usize>,
    /// Its place among the conversation's messages.
    pub(super) turn: usize,
    pub(super) message: &'c Message,
}

impl<'c> Passage<'c> {
    /// For the text of all of `conversation`: passages in which each reply follows the prompt that it would be served with.
    /// Replies share a passage where they can.
    pub(super) fn split(&self, template: &ChatTemplate, conversation: &Conversation) -> Result<Vec<Self>> {
        let replies =
            self.replies.iter().map(|reply| Ok((reply.turn, reply.message, self.text[reply.span.clone()].into())));
        Self::after_prompts(template, conversation, replies)
    }

    /// The same for a template of Harmony, from [`single_calls`].
    pub(super) fn of_harmony(
        template: &ChatTemplate,
        conversation: &'c Conversation,
        learnt: &[bool],
    ) -> Result<Vec<Self>> {
        let turns = conversation.messages.iter().enumerate().filter(|(_, turn)| turn.role == Role::Assistant);
        let turns = turns.zip(learnt).filter_map(|(turn, learnt)| learnt.then_some(turn));
        let replies = turns.map(|(turn, message)| Ok((turn, message, harmony::reply_text(template, message)?)));
        Self::after_prompts(template, conversation, replies)
    }

    /// Each of `replies` is a place in `conversation`, the message, and the text that is learnt for it.
    fn after_prompts(
        template: &ChatTemplate,
        conversation: &Conversation,
        replies: impl Iterator<Item = Result<(usize, &'c Message, String)>>,
    ) -> Result<Vec<Self>> {
        let mut passages = Vec::<Self>::new();
        for reply in replies {
            let (turn, message, written) = reply?;
            let (messages, tools) = (conversation.messages[..turn].to_vec(), conversation.tools.clone());
            let prompt = template.render_history(&Conversation { messages, tools }, true)?;
            let continued = passages.pop_if(|last| prompt.starts_with(&last.text));
            let mut replies = continued.map_or_else(Vec::new, |last| last.replies);
            replies.push(Reply { span: prompt.len()..prompt.len() + written.len(), turn, message });
            passages.push(Self { text: prompt + &written, replies });
            if passages.iter().map(|passage| passage.text.len()).sum::<usize>() > MAX_BYTES {
                return Err(Error::Template(format!(
                    "the model's chat template needs a row for each reply, and those would take over {} MiB; \
                     shorten the conversation",
                    MAX_BYTES >> 20
                )));
            }
        }
        Ok(passages)
    }
}

/// `conversation` with a turn for each call, as Harmony has, and which of those turns are `learnt`.
pub(super) fn single_calls(conversation: &Conversation, learnt: &[bool]) -> (Conversation, Vec<bool>) {
    let turns = conversation.messages.iter().filter(|turn| turn.role == Role::Assistant).zip(learnt);
    let learnt = turns.flat_map(|(turn, &learnt)| iter::repeat_n(learnt, turn.tool_calls.len().max(1))).collect();
    let messages = one_call_a_turn(conversation.messages.clone());
    (Conversation { messages, tools: conversation.tools.clone() }, learnt)
}

/// Whether later turns change what `template` writes up to the end of the first question. One that only drops old thoughts
/// does not.
pub(super) fn moves_context(template: &ChatTemplate) -> bool {
    let parameters = json!({"type": "object", "properties": {}});
    let tool = json!({"type": "function", "function": {"name": "probe", "description": "", "parameters": parameters}});
    let system = Message::new(Role::System, "Be brief.");
    // A template may reject a system prompt, or tools.
    [(None, None), (Some(system), None), (None, Some(tool))].into_iter().any(|(system, tool)| {
        let mut conversation = Conversation { messages: Vec::from_iter(system), tools: Vec::from_iter(tool) };
        let roles = [Role::User, Role::Assistant].into_iter().cycle();
        let mut turns = roles.zip(PROBES).map(|(role, text)| Message::new(role, text));
        conversation.messages.extend(turns.next());
        let prompt = template.render_prompt(&conversation).unwrap_or_default();
        conversation.messages.extend(turns);
        let opening = prompt.split_inclusive(PROBES[0]).next().unwrap_or_default();
        template.render(&conversation).is_ok_and(|whole| !whole.starts_with(opening))
    })
}
