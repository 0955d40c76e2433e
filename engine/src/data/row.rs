//! Reads a row in any of the supported layouts.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::columns;
use crate::formats::json::{Object, present};
use crate::text::{Conversation, MAX_MESSAGES, Message, Role, ToolCall, wrapped_tool};

/// Every member of a row that some layout reads.
pub(super) const COLUMNS: [&str; 12] = [
    "messages",
    "conversations",
    "tools",
    "functions",
    "system",
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "history",
    "text",
];

const TURN_MEMBERS: [&str; 12] = [
    "role",
    "from",
    "content",
    "value",
    "reasoning_content",
    "reasoning",
    "thinking",
    "tool_call_id",
    "name",
    "tool_calls",
    "function_call",
    "weight",
];

const LAYOUTS: &str = "`messages`, `conversations`, `prompt` with `completion`, `instruction` with `output`, or `text`";

pub(super) enum Row {
    Chat(Chat),
    /// A prompt and its completion as strings, and the same as a conversation.
    Completion {
        prompt: String,
        completion: String,
        chat: Chat,
    },
    Text(String),
}

#[derive(Default)]
pub(super) struct Chat {
    pub(super) conversation: Conversation,
    /// For each assistant message, whether it is to be learnt, or is only context.
    pub(super) learnt: Vec<bool>,
    /// Whether a tool or a call was not yet in the form that templates expect.
    pub(super) has_bare_tools: bool,
    /// The members of its turns that were not read.
    pub(super) unread: BTreeSet<String>,
}

impl Row {
    /// The row, and the names of its members that were not read.
    pub(super) fn parse(row: &Value) -> Result<(Self, BTreeSet<String>), String> {
        let row = row.as_object().ok_or_else(|| format!("the row is {}, not an object with {LAYOUTS}", kind(row)))?;
        columns::refuse_meaningful(row, false)?;
        let unread = |read: &[&str]| BTreeSet::from_iter(columns::unread(row, read).map(String::from));
        let has = |key| present(row, key).is_some();
        let mut chat = Chat::default();
        let layout: &[&str] = if let Some((key, turns)) = first_of(row, &["messages", "conversations"]) {
            if present(row, "conversations").is_some_and(|other| other != turns) {
                return Err("the row has both `messages` and `conversations`; keep one".into());
            }
            chat.extend(key, turns, true)?;
            &["messages", "conversations"]
        } else if has("prompt") && has("completion") {
            chat.add("prompt", &row["prompt"], Role::User)?;
            chat.add("completion", &row["completion"], Role::Assistant)?;
            &["prompt", "completion"]
        } else if has("instruction") && has("output") {
            chat.extend_with_instruction(row)?;
            chat.push(Message::new(Role::Assistant, string(row, &["output"])?.unwrap_or_default()), true);
            &["instruction", "input", "output", "history"]
        } else if let Some(text) = string(row, &["text"])? {
            return Ok((Self::Text(text), unread(&["text"])));
        } else {
            let found = Vec::from_iter(row.keys().filter(|key| present(row, key).is_some()).take(12));
            let empty = COLUMNS.iter().filter(|key| row.get(**key).is_some_and(Value::is_null));
            let empty = String::from_iter(empty.map(|key| format!("; `{key}` is empty")));
            return Err(format!("the row has {found:?}, but needs {LAYOUTS}{empty}"));
        };
        let mut chat = chat.finish(row)?;
        let mut unread = unread(&[layout, &["system", "tools", "functions"]].concat());
        unread.append(&mut chat.unread);
        let parsed = match (layout[0], row.get("prompt"), row.get("completion")) {
            ("prompt", Some(Value::String(prompt)), Some(Value::String(completion))) => {
                Self::Completion { prompt: prompt.clone(), completion: completion.clone(), chat }
            }
            _ => Self::Chat(chat),
        };
        Ok((parsed, unread))
    }
}

impl Chat {
    pub(super) fn replies(&self) -> impl Iterator<Item = &Message> {
        self.conversation.messages.iter().filter(|message| message.role == Role::Assistant)
    }

    fn push(&mut self, message: Message, learnt: bool) {
        self.learnt.extend((message.role == Role::Assistant).then_some(learnt));
        self.conversation.messages.push(message);
    }

    /// Adds a string as a turn of `role`, or a list of turns, which are learnt if `role` is the assistant.
    pub(super) fn add(&mut self, key: &str, value: &Value, role: Role) -> Result<(), String> {
        match value {
            Value::String(text) => self.push(Message::new(role, text), true),
            turns => self.extend(key, turns, role == Role::Assistant)?,
        }
        Ok(())
    }

    fn extend(&mut self, key: &str, turns: &Value, learnt: bool) -> Result<(), String> {
        for (index, turn) in list(key, turns)?.iter().enumerate() {
            let (message, weighted) =
                self.parse_turn(turn).map_err(|problem| format!("turn {} of `{key}`: {problem}", index + 1))?;
            self.push(message, learnt && weighted);
            let unread = turn.as_object().into_iter().flat_map(|turn| columns::unread(turn, &TURN_MEMBERS));
            self.unread.extend(unread.map(|member| format!("{key}.{member}")));
        }
        Ok(())
    }

    /// Adds the turns that come before the `output` in Alpaca's layout.
    pub(super) fn extend_with_instruction(&mut self, row: &Object) -> Result<(), String> {
        for exchange in optional_list(row, "history")?.iter() {
            let Some([Value::String(question), Value::String(reply)]) = exchange.as_array().map(Vec::as_slice) else {
                return Err("each entry of `history` must be a list of two strings".into());
            };
            self.push(Message::new(Role::User, question), true);
            self.push(Message::new(Role::Assistant, reply), true);
        }
        let parts = [string(row, &["instruction"])?, string(row, &["input"])?];
        let parts = Vec::from_iter(parts.into_iter().flatten().filter(|part| !part.trim().is_empty()));
        self.push(Message::new(Role::User, parts.join("\n\n")), true);
        Ok(())
    }

    /// Adds what every layout may have beside its turns.
    pub(super) fn finish(mut self, row: &Object) -> Result<Self, String> {
        let messages = &mut self.conversation.messages;
        if messages.len() > MAX_MESSAGES {
            return Err(format!("the row has {} turns, over the limit of {MAX_MESSAGES}; split it", messages.len()));
        }
        if let Some(system) = string(row, &["system"])?.filter(|system| !system.trim().is_empty()) {
            match messages.first().filter(|first| first.role == Role::System) {
                None => messages.insert(0, Message::new(Role::System, system)),
                Some(first) if first.content == system => {}
                Some(_) => return Err("the row has a `system` and a different system turn; keep one".into()),
            }
        }
        for key in ["tools", "functions"] {
            for tool in optional_list(row, key)?.iter() {
                let given = unquoted(key, tool)?;
                let tool = wrapped_tool(given.clone().into_owned()).map_err(|problem| format!("`{key}`: {problem}"))?;
                self.has_bare_tools |= tool != *given || key == "functions";
                if key == "tools" || !self.conversation.tools.contains(&tool) {
                    self.conversation.tools.push(tool);
                }
            }
        }
        Ok(self)
    }

    /// The message, and whether its `weight` lets it be learnt.
    fn parse_turn(&mut self, turn: &Value) -> Result<(Message, bool), String> {
        let turn =
            turn.as_object().ok_or_else(|| format!("it is {}, not an object with a role and content", kind(turn)))?;
        let speaker = string(turn, &["role", "from"])?.ok_or("it has no `role` or `from`")?.trim().to_lowercase();
        let role = match speaker.as_str() {
            "system" | "developer" => Role::System,
            "user" | "human" => Role::User,
            "assistant" | "gpt" | "model" | "function_call" => Role::Assistant,
            "tool" | "function" | "ipython" | "observation" => Role::Tool,
            _ => return Err(format!("the role {speaker:?} is unknown; use system, user, assistant or tool")),
        };
        if role == Role::Assistant {
            columns::refuse_turn_switches(turn)?;
        }
        let mut message = Message::new(role, "");
        message.reasoning_content =
            string(turn, &["reasoning_content", "reasoning", "thinking"])?.filter(|text| !text.trim().is_empty());
        message.tool_call_id = string(turn, &["tool_call_id"])?;
        message.name = string(turn, &["name"])?;
        let mut calls = optional_list(turn, "tool_calls")?.into_owned();
        calls.extend(present(turn, "function_call").cloned());
        match first_of(turn, &["content", "value"]) {
            Some((key, content)) if speaker == "function_call" => match unquoted(key, content)?.into_owned() {
                Value::Array(several) => calls.extend(several),
                one => calls.push(one),
            },
            Some((key, content)) => read_content(key, content, &mut message)?,
            None if calls.is_empty() => return Err("it has no `content` or `value`".into()),
            None => {}
        }
        message.tool_calls = calls.iter().map(parse_tool_call).collect::<Result<_, _>>()?;
        self.has_bare_tools |=
            calls.iter().any(|call| call.get("function").unwrap_or(call).get("parameters").is_some());
        if role != Role::Assistant && !calls.is_empty() {
            return Err("only the assistant can call tools".into());
        }
        match present(turn, "weight").map_or(Some(1.0), Value::as_f64) {
            Some(weight @ (0.0 | 1.0)) => Ok((message, weight == 1.0)),
            _ => Err("`weight` must be 0 or 1".into()),
        }
    }
}

/// Parts of the type `thinking` become the assistant's reasoning, and the others its text.
fn read_content(key: &str, content: &Value, message: &mut Message) -> Result<(), String> {
    let is_thought = |part: &&Value| part["type"] == "thinking" && !part["thinking"].is_null();
    let Some(parts) = content.as_array().filter(|_| message.role == Role::Assistant) else {
        return parse_text(key, content).map(|text| message.content = text);
    };
    let thoughts = parts.iter().filter(is_thought).map(|part| parse_text("thinking", &part["thinking"]));
    let thought = thoughts.collect::<Result<String, _>>()?;
    if !thought.trim().is_empty() && message.reasoning_content.get_or_insert_with(|| thought.clone()) != &thought {
        return Err("it has `reasoning_content` and a different part of type \"thinking\"; keep one".into());
    }
    message.content = parse_text(key, &parts.iter().filter(|part| !is_thought(part)).cloned().collect())?;
    Ok(())
}

fn parse_text(key: &str, content: &Value) -> Result<String, String> {
    fn text_of(part: &Value) -> Result<&str, String> {
        part.as_str().or(part["text"].as_str()).ok_or_else(|| match part["type"].as_str() {
            Some(kind) if kind != "text" => format!("it has a part of type {kind:?}, but only text can be learnt"),
            _ => "a part of its content has no `text`".into(),
        })
    }
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        other => Err(format!("`{key}` is {}, but must be a string or a list of text parts", kind(other))),
    }
}

fn parse_tool_call(call: &Value) -> Result<ToolCall, String> {
    let function = call.get("function").unwrap_or(call);
    let name = function["name"].as_str().ok_or("a tool call has no `name`")?.into();
    // OpenAI's format has the arguments as JSON inside a string, which templates would quote a second time.
    let given = function.get("arguments").unwrap_or(&function["parameters"]);
    let arguments = match unquoted("arguments", given)?.into_owned() {
        Value::Null => json!({}),
        arguments @ Value::Object(_) => arguments,
        other => return Err(format!("a tool call's `arguments` are {}, not an object", kind(&other))),
    };
    Ok(ToolCall { id: call["id"].as_str().map(String::from), name, arguments })
}

fn first_of<'a>(object: &'a Object, keys: &[&'static str]) -> Option<(&'static str, &'a Value)> {
    keys.iter().find_map(|&key| Some((key, present(object, key)?)))
}

pub(super) fn string(object: &Object, keys: &[&'static str]) -> Result<Option<String>, String> {
    match first_of(object, keys) {
        None => Ok(None),
        Some((_, Value::String(text))) => Ok(Some(text.clone())),
        Some((key, other)) => Err(format!("`{key}` is {}, but must be a string", kind(other))),
    }
}

fn list<'a>(key: &str, value: &'a Value) -> Result<Cow<'a, [Value]>, String> {
    match unquoted(key, value)? {
        Cow::Borrowed(Value::Array(items)) => Ok(items.into()),
        Cow::Owned(Value::Array(items)) => Ok(items.into()),
        other if other.is_null() => Ok(Cow::default()),
        other => Err(format!("`{key}` is {}, but must be a list", kind(&other))),
    }
}

fn optional_list<'a>(object: &'a Object, key: &str) -> Result<Cow<'a, [Value]>, String> {
    list(key, object.get(key).unwrap_or(&Value::Null))
}

/// The list of turns that `text` holds as JSON, where `key` may be either text or turns. The first item decides, so that a
/// faulty later turn is reported, and not learnt as text.
pub(super) fn turns_in(key: &str, text: &str) -> Result<Option<Value>, String> {
    let text = text.trim_start();
    if ["[{'role'", "[{'content'", "[{'from'"].iter().any(|start| text.starts_with(start)) {
        return Err(format!("`{key}` holds a list as Python prints it; write it with `json.dumps`"));
    }
    let is_turn = |turn: &Value| turn["role"].is_string() || turn["from"].is_string();
    let list = text.starts_with('[').then(|| serde_json::from_str::<Value>(text).ok()).flatten();
    Ok(list.filter(|list| is_turn(&list[0])))
}

/// Tables keep a value whose structure varies from row to row as JSON inside a string.
fn unquoted<'a>(key: &str, value: &'a Value) -> Result<Cow<'a, Value>, String> {
    match value {
        Value::String(text) if text.trim().is_empty() => Ok(Cow::Owned(Value::Null)),
        Value::String(text) => serde_json::from_str(text)
            .map(Cow::Owned)
            .map_err(|_| format!("`{key}` is a string that does not hold valid JSON")),
        other => Ok(Cow::Borrowed(other)),
    }
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "true or false",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}
