//! Takes a reply apart as it arrives. The parts, joined, do not depend on where the pieces were split.

use super::{CALL, CALL_END, CallFormat, PYTHON_TAG, Shape, THINK, THINK_END, Thinking};
use crate::generate::before_partial;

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
    /// Each tool's name, and its call's text up to the arguments.
    heads: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Where thoughts may start.
    Start,
    Thoughts,
    /// Where the answer starts, or goes on after a call.
    Answer,
    Text,
    /// At what may be a call.
    Head,
    Arguments(Nesting),
    /// After a call's arguments.
    Tail,
}

/// Finds the end of a JSON object.
#[derive(Clone, Copy, Debug, Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Whether `byte` is the object's last.
    fn ends_at(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            b'{' if !self.in_string => self.depth += 1,
            b'}' if !self.in_string => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}

impl Parser {
    /// For a reply of this shape.
    pub fn new(shape: &Shape) -> Self {
        let state = match shape.thinking {
            Thinking::No => State::Answer,
            Thinking::Maybe => State::Start,
            Thinking::Open => State::Thoughts,
        };
        let tools = shape.calls.iter().flat_map(|calls| calls.tools.iter().map(|tool| (calls.format, &tool.name)));
        Self {
            state,
            held: String::new(),
            skips_space: shape.thinking == Thinking::Open,
            format: shape.calls.as_ref().map(|calls| calls.format),
            heads: tools.map(|(format, name)| (name.clone(), format.head(name))).collect(),
        }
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

    /// What is still held back when the reply ends.
    pub fn finish(&mut self) -> Option<Part> {
        let rest = std::mem::take(&mut self.held);
        match self.state {
            _ if rest.is_empty() => None,
            State::Thoughts => Some(Part::Reasoning(rest)),
            State::Arguments(_) | State::Tail => None,
            State::Start | State::Answer | State::Text | State::Head => Some(Part::Content(rest)),
        }
    }

    /// The next state, or `None` to wait for more text.
    fn advance(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        let is_tagged = self.format == Some(CallFormat::Tagged);
        match self.state {
            State::Start => match self.held.trim_start() {
                start if start.starts_with(THINK) => {
                    self.skip(self.held.len() - start.len() + THINK.len());
                    Some(State::Thoughts)
                }
                start => (!THINK.starts_with(start)).then_some(State::Answer),
            },
            State::Thoughts => {
                self.pass_until(THINK_END, Part::Reasoning, parts)?;
                self.skip(self.held.len() - self.held.trim_start().len() + THINK_END.len());
                Some(State::Answer)
            }
            State::Answer if self.format == Some(CallFormat::Bare) => Some(State::Head),
            State::Answer => Some(State::Text),
            State::Text if is_tagged => self.pass_until(CALL, Part::Content, parts).map(|()| State::Head),
            State::Text => {
                parts.push(Part::Content(std::mem::take(&mut self.held)));
                None
            }
            State::Head => self.read_head(if is_tagged { CALL } else { PYTHON_TAG }, parts),
            State::Arguments(mut nesting) => {
                let last = self.held.bytes().position(|byte| nesting.ends_at(byte));
                parts.push(Part::Arguments(self.take(last.map_or(self.held.len(), |last| last + 1))));
                Some(if last.is_some() { State::Tail } else { State::Arguments(nesting) })
            }
            State::Tail => {
                let end = if is_tagged { CALL_END } else { "}" };
                self.skip(self.held.find(end)? + end.len());
                Some(State::Answer)
            }
        }
    }

    /// Passes text on, up to the white space before `mark`. Returns `Some` once the mark has come.
    fn pass_until(&mut self, mark: &str, part: fn(String) -> Part, parts: &mut Vec<Part>) -> Option<()> {
        let found = self.held.find(mark);
        let settled = self.held[..found.unwrap_or_else(|| before_partial(&self.held, mark))].trim_end().len();
        if settled > 0 {
            parts.push(part(self.take(settled)));
        }
        found.map(drop)
    }

    fn read_head(&mut self, mark: &str, parts: &mut Vec<Part>) -> Option<State> {
        let start = self.held.trim_start();
        let call = start.strip_prefix(mark).unwrap_or(start).trim_start();
        let before = self.held.len() - call.len();
        if let Some((name, head)) = self.heads.iter().find(|(_, head)| call.starts_with(head)) {
            parts.push(Part::Call(name.clone()));
            self.skip(before + head.len());
            return Some(State::Arguments(Nesting::default()));
        }
        if mark.starts_with(start) || self.heads.iter().any(|(_, head)| head.starts_with(call)) {
            return None;
        }
        // It only looked like a call.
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
