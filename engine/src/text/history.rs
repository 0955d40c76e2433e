//! Fits a client's history to a template that takes only some orders of messages.

use super::{ChatTemplate, Conversation, Message, Role};
use crate::{Error, Result};

/// Each keeps every message's text. They are tried one on top of the other, the smallest change first.
const REPAIRS: [fn(Vec<Message>) -> Vec<Message>; 5] =
    [one_system_turn, user_turn_first, one_call_a_turn, alternating_turns, no_system_turn];

impl ChatTemplate {
    /// As [`render_prompt`](Self::render_prompt), or without `add_generation_prompt` as [`render`](Self::render). If
    /// the template rejects the order of the messages, or drops a system turn, they are rearranged until it does not.
    pub fn render_history(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let render = |conversation: &Conversation| match add_generation_prompt {
            true => self.render_prompt(conversation),
            false => self.render(conversation),
        };
        let is_settled = |rendered: &Result<String>| match rendered {
            Ok(text) => has_system_turns(text, conversation),
            Err(error) => !matches!(error, Error::Template(_)),
        };
        let first = render(conversation);
        if is_settled(&first) {
            return first;
        }
        let mut repaired = conversation.clone();
        for repair in REPAIRS {
            let messages = repair(repaired.messages.clone());
            if messages != repaired.messages {
                repaired.messages = messages;
                let rendered = render(&repaired);
                if is_settled(&rendered) {
                    return rendered;
                }
            }
        }
        first
    }
}

/// Only a history with a system turn after its first message is looked at: templates may rewrite a first one.
fn has_system_turns(text: &str, conversation: &Conversation) -> bool {
    let is_system = |message: &&Message| message.role == Role::System;
    let mut rest = text;
    // They are looked for in order, so that the text is read once.
    let mut is_next =
        |message: &Message| rest.split_once(message.content.trim()).map(|(_, after)| rest = after).is_some();
    !conversation.messages.iter().skip(1).any(|message| is_system(&message))
        || conversation.messages.iter().filter(is_system).all(&mut is_next)
}

/// Those at the start are joined. A later one stays in its place as the user's, so the prompt's start stays cached.
fn one_system_turn(mut messages: Vec<Message>) -> Vec<Message> {
    let later = messages.iter_mut().skip_while(|message| message.role == Role::System);
    later.filter(|message| message.role == Role::System).for_each(|message| message.role = Role::User);
    join_neighbours(messages, &[Role::System])
}

/// A client that has cut its history may start with the assistant's turn, or have none of the user's.
fn user_turn_first(mut messages: Vec<Message>) -> Vec<Message> {
    let first = messages.iter().take_while(|message| message.role == Role::System).count();
    if messages.get(first).is_none_or(|message| message.role != Role::User) {
        messages.insert(first, Message::new(Role::User, ""));
    }
    messages
}

/// Each call is followed by the result that came in its place in the order.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let (mut repaired, mut rest) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = rest.next() {
        let further = message.tool_calls.split_off(message.tool_calls.len().min(1));
        repaired.push(message);
        for call in further {
            repaired.extend(rest.next_if(|message| message.role == Role::Tool));
            repaired.push(Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") });
        }
    }
    repaired
}

fn alternating_turns(messages: Vec<Message>) -> Vec<Message> {
    join_neighbours(messages, &[Role::User, Role::Assistant])
}

fn no_system_turn(mut messages: Vec<Message>) -> Vec<Message> {
    messages.iter_mut().filter(|message| message.role == Role::System).for_each(|message| message.role = Role::User);
    join_neighbours(messages, &[Role::User])
}

/// Joins neighbours of one of `roles`, unless the first has calls or the second has thoughts.
fn join_neighbours(mut messages: Vec<Message>, roles: &[Role]) -> Vec<Message> {
    messages.dedup_by(|next, last| {
        let is_plain = last.tool_calls.is_empty() && next.reasoning_content.is_none();
        let joins = is_plain && next.role == last.role && roles.contains(&last.role);
        if joins {
            last.content.extend([if last.content.is_empty() { "" } else { "\n\n" }, &next.content]);
            last.tool_calls.append(&mut next.tool_calls);
        }
        joins
    });
    messages
}
