//! Takes a reply apart as it arrives. The parts, joined, do not depend on where the pieces were split.

use std::sync::Arc;

use super::{CallFormat, Shape, Tool, elements, gemma, harmony, json, mistral};
use crate::text::{Thinking, ThoughtFormat, before_partial};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// More of its thoughts.
    Reasoning(String),
    /// More of its text.
    Content(String),
    /// The start of a call of this function.
    Call(String),
    /// More of the latest call's arguments, which are JSON.
    Arguments(String),
}

/// Turns pieces of a reply into [`Part`]s, and holds back what is still in doubt.
#[derive(Clone, Debug)]
pub struct Parser {
    state: State,
    held: String,
    /// Whether white space is dropped until something else comes, as it is around thoughts and calls.
    skips_space: bool,
    format: Option<CallFormat>,
    /// Each tool, after its call's text up to the arguments.
    tools: Arc<[(String, Tool)]>,
}

#[derive(Clone, Debug)]
enum State {
    /// Where thoughts may start.
    Start(ThoughtFormat),
    Thoughts(ThoughtFormat),
    /// Where the answer starts, or goes on after a call.
    Answer,
    Text,
    /// At what may be a call.
    Head(CallFormat),
    Arguments(CallFormat, Reader),
    /// After a call's arguments.
    Tail(CallFormat),
    /// Anywhere in a reply of that format.
    Harmony(harmony::Reader),
}

/// Turns a call's arguments into JSON.
#[derive(Clone, Debug)]
enum Reader {
    Json(json::Reader),
    Elements(elements::Reader),
    Gemma(gemma::Reader),
    Mistral(mistral::Reader),
}

impl Reader {
    fn new(format: CallFormat, tool: &Tool) -> Self {
        match format {
            CallFormat::Tagged | CallFormat::Bare | CallFormat::MistralList | CallFormat::Harmony => {
                Self::Json(json::Reader::default())
            }
            CallFormat::Elements => Self::Elements(elements::Reader::new(&tool.parameters)),
            CallFormat::Gemma => Self::Gemma(gemma::Reader::default()),
            CallFormat::Mistral => Self::Mistral(mistral::Reader::default()),
        }
    }

    fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        match self {
            Self::Json(reader) => reader.read(text, json),
            Self::Elements(reader) => reader.read(text, json),
            Self::Gemma(reader) => reader.read(text, json),
            Self::Mistral(reader) => reader.read(text, json),
        }
    }
}

impl Parser {
    /// For a reply of this shape.
    pub fn new(shape: &Shape) -> Self {
        let state = match shape.thinking {
            _ if shape.is_harmony() => State::Harmony(harmony::Reader::new(shape)),
            Thinking::No | Thinking::Closed(_) => State::Answer,
            Thinking::Maybe(format) => State::Start(format),
            Thinking::Open(format) => State::Thoughts(format),
        };
        let tools =
            shape.calls.iter().flat_map(|calls| calls.tools.iter().map(|tool| (calls.format.head(&tool.name), tool)));
        Self {
            skips_space: matches!(state, State::Thoughts(_)),
            state,
            held: String::new(),
            format: shape.calls.as_ref().map(|calls| calls.format),
            tools: tools.map(|(head, tool)| (head, tool.clone())).collect(),
        }
    }

    /// This parser, before its first piece, made to leave thoughts and their marks in the text.
    pub fn keeping_thoughts(mut self) -> Self {
        match &mut self.state {
            State::Harmony(reader) => reader.keeps_thoughts = true,
            state => (*state, self.skips_space) = (State::Answer, false),
        }
        self
    }

    /// The parts that `piece` settles.
    pub fn push(&mut self, piece: &str) -> Vec<Part> {
        self.held += piece;
        let mut parts = Vec::new();
        loop {
            if self.skips_space {
                self.take(self.held.len() - self.held.trim_start().len());
                self.skips_space = self.held.is_empty();
            }
            if self.held.is_empty() {
                return parts;
            }
            let Some(next) = self.advance(&mut parts) else { return parts };
            self.state = next;
        }
    }

    /// Whether the reply is in its thoughts, and not in the middle of what may be a mark.
    pub(super) fn can_end_thoughts(&self) -> bool {
        let is_thinking = match &self.state {
            State::Harmony(reader) => reader.is_thinking(),
            state => matches!(state, State::Thoughts(_)),
        };
        is_thinking && self.held.trim_start().is_empty()
    }

    /// What is still held back when the reply ends.
    pub fn finish(&mut self) -> Option<Part> {
        let rest = std::mem::take(&mut self.held);
        match self.state {
            _ if rest.is_empty() => None,
            State::Harmony(ref mut reader) => reader.finish(&rest),
            State::Thoughts(_) => Some(Part::Reasoning(rest)),
            State::Arguments(..) | State::Tail(_) => None,
            State::Start(_) | State::Answer | State::Text | State::Head(_) => Some(Part::Content(rest)),
        }
    }

    /// The next state, or `None` to wait for more text.
    fn advance(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        match self.state {
            State::Start(format) => match self.held.trim_start() {
                start if start.starts_with(format.opening()) => {
                    self.skip(self.held.len() - start.len() + format.opening().len());
                    Some(State::Thoughts(format))
                }
                start => (!format.opening().starts_with(start)).then_some(State::Answer),
            },
            State::Thoughts(format) => {
                let calls = self.format.filter(|calls| calls.ends_thoughts());
                let mark =
                    self.pass_until([Some(format.closing()), calls.map(CallFormat::opening)], Part::Reasoning, parts)?;
                if mark != format.closing() {
                    self.skip(0);
                    return Some(State::Answer);
                }
                self.skip(self.held.len() - self.held.trim_start().len() + format.closing().len());
                Some(State::Answer)
            }
            State::Answer if self.format == Some(CallFormat::Bare) => Some(State::Head(CallFormat::Bare)),
            State::Answer => Some(State::Text),
            State::Text => match self.format {
                None | Some(CallFormat::Bare) => {
                    parts.push(Part::Content(std::mem::take(&mut self.held)));
                    None
                }
                Some(format) => {
                    self.pass_until([Some(format.opening()), format.unmarked_opening()], Part::Content, parts)?;
                    Some(State::Head(format))
                }
            },
            State::Harmony(ref mut reader) => {
                let mut rest = self.held.as_str();
                reader.read(&mut rest, parts);
                self.take(self.held.len() - rest.len());
                None
            }
            State::Head(format) => self.read_head(format, parts),
            State::Arguments(format, ref mut reader) => {
                let (mut rest, mut json) = (self.held.as_str(), String::new());
                let has_ended = reader.read(&mut rest, &mut json);
                self.take(self.held.len() - rest.len());
                parts.extend((!json.is_empty()).then_some(Part::Arguments(json)));
                has_ended.then_some(State::Tail(format))
            }
            // A call without its opening mark may lack the closing one too.
            State::Tail(format) if format.unmarked_opening().is_some() => {
                let rest = self.held.trim_start();
                let after = rest.strip_prefix(format.closing());
                if after.is_none() && format.closing().starts_with(rest) {
                    return None;
                }
                self.skip(self.held.len() - after.unwrap_or(rest).len());
                Some(State::Answer)
            }
            State::Tail(format @ CallFormat::MistralList) => {
                let rest = self.held.split_once(format.closing())?.1.trim_start();
                let has_more = rest.chars().next()? == ',';
                self.skip(self.held.len() - rest.strip_prefix([',', ']']).unwrap_or(rest).len());
                Some(if has_more { State::Head(format) } else { State::Answer })
            }
            State::Tail(format) => {
                self.skip(self.held.find(format.closing())? + format.closing().len());
                Some(State::Answer)
            }
        }
    }

    /// Passes text on, up to the white space before the first of `marks`. Returns that mark once it has come.
    fn pass_until<'m>(
        &mut self,
        marks: [Option<&'m str>; 2],
        part: fn(String) -> Part,
        parts: &mut Vec<Part>,
    ) -> Option<&'m str> {
        let marks = marks.into_iter().flatten();
        let found = marks.clone().filter_map(|mark| Some((self.held.find(mark)?, mark))).min();
        let doubtful = marks.map(|mark| before_partial(&self.held, mark)).min().unwrap_or(self.held.len());
        let settled = self.held[..found.map_or(doubtful, |(at, _)| at)].trim_end().len();
        if settled > 0 {
            parts.push(part(self.take(settled)));
        }
        found.map(|(_, mark)| mark)
    }

    fn read_head(&mut self, format: CallFormat, parts: &mut Vec<Part>) -> Option<State> {
        let (mark, start) = (format.opening(), self.held.trim_start());
        let call = match start.strip_prefix(mark).map(str::trim_start) {
            Some(list) if format == CallFormat::MistralList => list.strip_prefix('[').unwrap_or(list),
            call => call.unwrap_or(start),
        };
        let before = self.held.len() - call.len();
        if let Some((head, tool)) = self.tools.iter().find(|(head, _)| call.starts_with(head)) {
            parts.push(Part::Call(tool.name.clone()));
            let reader = Reader::new(format, tool);
            self.skip(before + head.len());
            return Some(State::Arguments(format, reader));
        }
        if mark.starts_with(start) || self.tools.iter().any(|(head, _)| head.starts_with(call)) {
            return None;
        }
        // It only looked like a call. Its mark is passed on as text, or it would be found again.
        let unmarked = format.unmarked_opening().filter(|unmarked| start.starts_with(unmarked));
        let before = before + unmarked.map_or(0, str::len);
        if before > 0 {
            parts.push(Part::Content(self.take(before)));
        }
        Some(State::Text)
    }

    fn take(&mut self, bytes: usize) -> String {
        self.held.drain(..bytes).collect()
    }

    /// Drops a mark, and the white space that follows it.
    fn skip(&mut self, bytes: usize) {
        self.take(bytes);
        self.skips_space = true;
    }
}
