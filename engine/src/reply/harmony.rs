//! Replies in [Harmony](crate::text::harmony). Thoughts, text and a call are messages of their own, so this format has
//! its own grammar and reader for the whole reply. A call's header names the tool before or after the channel:
//!
//! ```text
//! <|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{"city": "Köln"}<|call|>
//! <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Köln"}<|call|>
//! ```

use super::rules::{Rules, literal};
use super::{CallFormat, Part, Shape, json};
use crate::Result;
use crate::text::harmony::{ASSISTANT, CHANNEL, CONSTRAIN, END, MESSAGE, PREAMBLE, START};
use crate::text::{Thinking, ThoughtFormat, before_partial};

/// What lies between two messages, up to the second one's role. Either mark alone is taken for a mention.
const BOUNDARY: &str = "<|end|><|start|>";
const RECIPIENT: &str = " to=";
pub(super) const FUNCTION: &str = " to=functions.";

impl Shape {
    pub(super) fn is_harmony(&self) -> bool {
        self.thinking.format() == Some(ThoughtFormat::Harmony)
            || self.calls.as_ref().is_some_and(|calls| calls.format == CallFormat::Harmony)
    }
}

/// The body of the grammar's first rule. `answer` is the rule for the final channel if that is kept to a schema, and
/// `has_text` says whether it is free.
///
/// Each header is one lexeme, since the lexer cannot go back where several start alike.
pub(super) fn rule(rules: &mut Rules, shape: &Shape, answer: Option<String>, has_text: bool) -> Result<String> {
    let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(literal);
    rules.add(&format!(r#"TYPE: (" "? {constrain} " "? | " ") /[A-Za-z0-9_-]{{1,32}}/"#))?;
    rules.add(&format!(r#"CALL_CHANNEL: {channel} ("commentary" | "analysis")"#))?;
    // A model that may call sometimes starts on the channel for calls, and then names another.
    let slip = shape.calls.as_ref().map(|_| format!(r#"({channel} "commentary" " to=assistant"?)?"#));
    let slip = slip.unwrap_or_default();
    rules.add(&format!(r#"ANALYSIS: {slip} {channel} "analysis" {message}"#))?;
    rules.add(&format!(r#"FINAL: {slip} {channel} "final" TYPE? {message}"#))?;

    // This rule runs from a header to the end of the reply.
    let messages = rules.new_name();
    let onward = format!(r#"{} "assistant" {messages}"#, rules.shortest(&format!("ANY {}", literal(BOUNDARY)))?);
    let text = has_text.then(|| format!("(ANY | {onward})"));
    let may_think = matches!(shape.thinking, Thinking::Maybe(_) | Thinking::Open(_));
    let mut choices = Vec::from_iter(may_think.then(|| format!("ANALYSIS {onward}")));
    let answer = answer.or(text.clone());
    choices.extend(answer.iter().map(|answer| format!("FINAL {answer}")));
    if let Some(calls) = &shape.calls {
        choices.extend(text.map(|text| format!("{} {text}", literal(PREAMBLE))));
        for tool in &calls.tools {
            let (header, to) = (rules.new_name().to_uppercase(), literal(&calls.format.head(&tool.name)));
            rules.add(&format!("{header}: ({to} CALL_CHANNEL | CALL_CHANNEL {to} CALL_CHANNEL?) TYPE? {message}"))?;
            choices.push(format!("{header} {}", json::object_rule(rules, &tool.parameters)?));
        }
    }
    rules.add(&format!("{messages}: {}", choices.join(" | ")))?;

    Ok(match shape.thinking {
        // A prompt need not have opened the assistant's turn.
        Thinking::Maybe(_) | Thinking::Closed(_) => format!("{}? {messages}", literal(ASSISTANT)),
        Thinking::Open(_) => onward,
        Thinking::No => answer.unwrap_or_else(|| format!("{} {messages}", literal(&[END, ASSISTANT].concat()))),
    })
}

/// Takes a reply apart, whether or not it was kept to the grammar.
#[derive(Clone, Debug)]
pub(super) struct Reader {
    state: State,
    tools: Vec<String>,
    /// Whether the final channel holds JSON, whose strings may spell anything.
    has_schema: bool,
    /// Whether thoughts are passed on as text, between their marks.
    pub(super) keeps_thoughts: bool,
    /// For each [`Kind`], what goes before its next piece. Two messages of one kind are a blank line apart.
    gaps: [Gap; 2],
}

#[derive(Clone, Debug)]
enum State {
    /// Where a header should start.
    Start,
    Header,
    Body(Kind),
    /// In an answer that no other message can follow.
    Last,
    Arguments(json::Reader),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Thoughts,
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Gap {
    NothingYet,
    InMessage,
    AfterMessage,
}

impl Reader {
    pub(super) fn new(shape: &Shape) -> Self {
        let has_schema = shape.schema.is_some();
        let state = match shape.thinking {
            Thinking::Maybe(_) | Thinking::Closed(_) => State::Start,
            Thinking::Open(_) => State::Body(Kind::Thoughts),
            Thinking::No => State::Body(Kind::Text),
        };
        let tools = shape.calls.iter().flat_map(|calls| &calls.tools).map(|tool| tool.name.clone()).collect();
        Self { state, tools, has_schema, keeps_thoughts: false, gaps: [Gap::NothingYet; 2] }
    }

    pub(super) fn is_thinking(&self) -> bool {
        matches!(self.state, State::Body(Kind::Thoughts))
    }

    /// Moves what is settled from `text` to `parts`.
    pub(super) fn read(&mut self, text: &mut &str, parts: &mut Vec<Part>) {
        while let Some(next) = self.advance(text, parts) {
            self.state = next;
        }
    }

    /// What becomes of the `rest` that is still held back when the reply ends.
    pub(super) fn finish(&mut self, rest: &str) -> Option<Part> {
        match self.state {
            State::Body(kind) => self.part(kind, if rest.starts_with(END) { "" } else { rest }),
            // The model may have left out the mark that ends the header.
            State::Header => self.part(kind_of(rest), channel_of(rest).1),
            State::Start | State::Last | State::Arguments(_) => None,
        }
    }

    /// The next state, or `None` to wait for more text.
    fn advance(&mut self, text: &mut &str, parts: &mut Vec<Part>) -> Option<State> {
        match self.state {
            State::Start => {
                let starts = [START, CHANNEL, RECIPIENT];
                let is_header = starts.iter().any(|start| text.starts_with(start));
                let is_text = !starts.iter().any(|start| start.starts_with(*text));
                is_header.then_some(State::Header).or(is_text.then_some(State::Body(Kind::Text)))
            }
            State::Header => {
                let (header, rest) = text.split_once(MESSAGE)?;
                *text = rest;
                Some(self.open(header, parts))
            }
            State::Body(kind) => {
                let found = text.find(BOUNDARY);
                let (settled, rest) = text.split_at(found.unwrap_or_else(|| before_partial(text, BOUNDARY)));
                parts.extend(self.part(kind, settled));
                *text = rest;
                *text = rest.strip_prefix(BOUNDARY)?;
                if kind == Kind::Thoughts && self.keeps_thoughts {
                    parts.push(Part::Content(END.into()));
                } else if self.gaps[kind as usize] == Gap::InMessage {
                    self.gaps[kind as usize] = Gap::AfterMessage;
                }
                Some(State::Header)
            }
            State::Last => {
                parts.extend(self.part(Kind::Text, std::mem::take(text)));
                None
            }
            State::Arguments(ref mut reader) => {
                let mut json = String::new();
                let has_ended = reader.read(text, &mut json);
                parts.extend((!json.is_empty()).then_some(Part::Arguments(json)));
                has_ended.then_some(State::Header)
            }
        }
    }

    /// The state after `header`.
    fn open(&self, header: &str, parts: &mut Vec<Part>) -> State {
        let called = header.split_once(FUNCTION).and_then(|(_, named)| {
            let is_whole = |rest: &str| rest.is_empty() || rest.starts_with([' ', '<']);
            let tools = self.tools.iter().filter(|name| named.strip_prefix(name.as_str()).is_some_and(is_whole));
            tools.max_by_key(|name| name.len())
        });
        if let Some(name) = called {
            parts.push(Part::Call(name.clone()));
            return State::Arguments(json::Reader::default());
        }
        match kind_of(header) {
            Kind::Text if self.has_schema => return State::Last,
            Kind::Thoughts if self.keeps_thoughts => parts.push(Part::Content(ThoughtFormat::Harmony.start())),
            _ => {}
        }
        State::Body(kind_of(header))
    }

    fn part(&mut self, kind: Kind, text: &str) -> Option<Part> {
        if text.is_empty() {
            return None;
        }
        let is_later = std::mem::replace(&mut self.gaps[kind as usize], Gap::InMessage) == Gap::AfterMessage;
        let text = [if is_later { "\n\n" } else { "" }, text].concat();
        Some(if kind == Kind::Thoughts && !self.keeps_thoughts { Part::Reasoning(text) } else { Part::Content(text) })
    }
}

/// A message to a tool that the client did not give, such as the model's own `python`, is not meant for the user.
fn kind_of(header: &str) -> Kind {
    let is_for_tool = header.split(RECIPIENT).skip(1).any(|recipient| !recipient.starts_with("assistant"));
    if is_for_tool || channel_of(header).0 == "analysis" { Kind::Thoughts } else { Kind::Text }
}

/// The last channel that `header` names, and any text after it that is neither a recipient nor a type.
fn channel_of(header: &str) -> (&str, &str) {
    let named = header.rsplit_once(CHANNEL).map_or("", |(_, named)| named);
    let (channel, rest) =
        named.split_at(named.find(|letter: char| !letter.is_ascii_lowercase()).unwrap_or(named.len()));
    let is_header = RECIPIENT.starts_with(rest) || header.contains(RECIPIENT) || rest.trim_start().starts_with('<');
    (channel, if is_header { "" } else { rest.trim_start() })
}
