//! Fits a client's history to a template that takes only some orders of messages, or only some schemas.

use std::collections::HashMap;
use std::iter;

use serde_json::Value;

use super::tool_schema::simpler_tools;
use super::{ChatTemplate, Conversation, Message, Role, harmony};
use crate::{Error, Result, Setting};

/// Each keeps every message's text. They are tried one on top of the other, the smallest change first.
const REPAIRS: [fn(Vec<Message>) -> Vec<Message>; 6] =
    [results_beside_calls, one_system_turn, user_turn_first, one_call_a_turn, alternating_turns, no_system_turn];

/// Stands in for a message's text, which a template may escape, trim or rewrite.
const MARK: &str = "Message7f3a9c1e";

impl ChatTemplate {
    /// As [`render_prompt`](Self::render_prompt), or without `add_generation_prompt` as [`render`](Self::render). If
    /// the template rejects the order of the messages, or drops a system turn or a tool's result, they are rearranged
    /// until it does not. A tool that it rejects is shown in a simpler form.
    pub fn render_history(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let render = |conversation: &Conversation| {
            let changed = harmony::for_faulty_template(self, conversation, add_generation_prompt);
            let conversation = changed.as_ref().unwrap_or(conversation);
            if add_generation_prompt { self.render_prompt(conversation) } else { self.render(conversation) }
        };
        let is_settled = |rendered: &Result<String>, given: &Conversation| match rendered {
            Ok(text) => {
                has_system_turns(text, conversation)
                    && self.keeps_system_prompt(text, given)
                    && self.keeps_results(given)
            }
            Err(error) => !matches!(error, Error::Template(_)),
        };
        let mut first = render(conversation);
        if is_settled(&first, conversation) {
            return first;
        }
        let mut repaired = conversation.clone();
        if first.is_err() && self.simplify_tools(&mut repaired.tools) {
            first = render(&repaired);
            if is_settled(&first, &repaired) {
                return first;
            }
        }
        if first.is_ok()
            && let Some(moved) = self.with_system_prompt_in_latest_turn(&repaired)
        {
            let rendered = render(&moved);
            if is_settled(&rendered, &moved) {
                return rendered;
            }
        }
        if first.is_ok() && !self.keeps_results(&repaired) {
            first = Err(Error::Template(format!(
                "the model's chat template leaves out messages with the role `tool`. Send their text as the user's, or \
                 pass another template with {}",
                Setting("chat_template_file")
            )));
        }
        for repair in REPAIRS {
            let messages = repair(repaired.messages.clone());
            if messages != repaired.messages {
                repaired.messages = messages;
                let rendered = render(&repaired);
                if is_settled(&rendered, &repaired) {
                    return rendered;
                }
            }
        }
        first
    }

    /// Whether `text`, which was written for `conversation`, has its first message if that is a system turn.
    fn keeps_system_prompt(&self, text: &str, conversation: &Conversation) -> bool {
        let system = conversation.messages.first().filter(|first| first.role == Role::System);
        system.is_none_or(|system| text.contains(system.content.trim()) || self.writes_first(conversation.clone()))
    }

    fn writes_first(&self, mut conversation: Conversation) -> bool {
        conversation.messages[0].content = MARK.into();
        !self.render_prompt(&conversation).is_ok_and(|text| !text.contains(MARK))
    }

    /// Mistral-Nemo's template writes the system prompt into the user's latest turn, but only while no call follows that.
    /// For such a template, this is `conversation` with the system prompt in that place.
    fn with_system_prompt_in_latest_turn(&self, conversation: &Conversation) -> Option<Conversation> {
        let Conversation { messages, tools } = conversation;
        let latest = messages.iter().rposition(|message| message.role == Role::User)?;
        let asked = Conversation { messages: messages[..=latest].to_vec(), tools: tools.clone() };
        if messages[0].role != Role::System || self.writes_first(conversation.clone()) || !self.writes_first(asked) {
            return None;
        }
        let mut moved = conversation.clone();
        moved.messages[latest].content = [&messages[0].content, "\n\n", &messages[latest].content].concat();
        moved.messages.remove(0);
        Some(moved)
    }

    fn keeps_results(&self, conversation: &Conversation) -> bool {
        let count = conversation.messages.iter().filter(|message| message.role == Role::Tool).count();
        if count == 0 {
            return true;
        }
        let mut marked = conversation.clone();
        let results = marked.messages.iter_mut().filter(|message| message.role == Role::Tool);
        results.for_each(|result| result.content = MARK.into());
        !self.render_prompt(&marked).is_ok_and(|text| text.matches(MARK).count() < count)
    }

    /// Replaces each tool that the template rejects with its fullest form that it takes, and says whether there was one.
    fn simplify_tools(&self, tools: &mut [Value]) -> bool {
        let is_rejected = |tool: &Value| {
            let probe = Conversation { messages: vec![Message::new(Role::User, "?")], tools: vec![tool.clone()] };
            matches!(self.render_prompt(&probe), Err(Error::Template(_)))
        };
        let mut has_changed = false;
        for tool in tools.iter_mut().filter(|tool| is_rejected(tool)) {
            if let Some(simpler) = simpler_tools(tool.clone()).find(|simpler| !is_rejected(simpler)) {
                let name = &tool["function"]["name"];
                tracing::warn!("the chat template rejects the tool {name}, so the model sees a simpler form of it");
                (*tool, has_changed) = (simpler, true);
            }
        }
        has_changed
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

/// A result moves up to the call with its id, or else to the last calls if they lack one. With no call it is the user's.
fn results_beside_calls(messages: Vec<Message>) -> Vec<Message> {
    // Each is a message, and then the results of its calls.
    let mut groups = Vec::<Vec<Message>>::new();
    let (mut by_id, mut last_calls) = (HashMap::<String, usize>::new(), None);
    for message in messages {
        if message.role != Role::Tool {
            by_id.extend(message.tool_calls.iter().filter_map(|call| Some((call.id.clone()?, groups.len()))));
            last_calls = if message.tool_calls.is_empty() { last_calls } else { Some(groups.len()) };
            groups.push(vec![message]);
            continue;
        }
        let is_open = |&at: &usize| at + 1 == groups.len() || groups[at].len() <= groups[at][0].tool_calls.len();
        match message.tool_call_id.as_ref().and_then(|id| by_id.get(id).copied()).or(last_calls.filter(is_open)) {
            Some(at) => groups[at].push(message),
            None => groups.push(vec![Message::new(Role::User, message.content)]),
        }
    }
    groups.into_iter().flatten().collect()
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

/// Each call is followed by its result. Unless their ids pair them all, that is the one in its place in the order.
pub(crate) fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let (mut repaired, mut rest) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = rest.next() {
        let mut results = Vec::from_iter(iter::from_fn(|| rest.next_if(|next| next.role == Role::Tool)));
        let places: HashMap<_, _> = message.tool_calls.iter().map(|call| &call.id).zip(0..).collect();
        if results.iter().all(|result| places.contains_key(&result.tool_call_id)) {
            results.sort_by_key(|result| places[&result.tool_call_id]);
        }
        let mut results = results.into_iter();
        let further = message.tool_calls.split_off(message.tool_calls.len().min(1));
        repaired.push(message);
        for call in further {
            repaired.extend(results.next());
            repaired.push(Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") });
        }
        repaired.extend(results);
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
