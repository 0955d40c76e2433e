//! Where a reply's thoughts start and end.

use super::{ChatTemplate, Message};

/// How a model marks its thoughts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ThoughtFormat {
    /// Qwen and DeepSeek: `<think>...</think>`.
    Tags,
    /// Gemma 4: `<|channel>thought...<channel|>`.
    Channel,
    /// Mistral: `[THINK]...[/THINK]`.
    Brackets,
}

impl ThoughtFormat {
    pub(crate) const ALL: [Self; 3] = [Self::Tags, Self::Channel, Self::Brackets];

    /// The one that `template` knows, if any.
    pub(crate) fn of(template: &ChatTemplate) -> Option<Self> {
        Self::ALL.into_iter().find(|format| template.source().contains(format.closing()))
    }

    pub(crate) fn opening(self) -> &'static str {
        match self {
            Self::Tags => "<think>",
            Self::Channel => "<|channel>thought",
            Self::Brackets => "[THINK]",
        }
    }

    pub(crate) fn closing(self) -> &'static str {
        match self {
            Self::Tags => "</think>",
            Self::Channel => "<channel|>",
            Self::Brackets => "[/THINK]",
        }
    }

    /// What templates put between the thoughts and each of their marks.
    fn padding(self) -> &'static str {
        match self {
            Self::Tags | Self::Channel => "\n",
            Self::Brackets => "",
        }
    }

    /// All that comes before the thoughts.
    pub(crate) fn start(self) -> String {
        [self.opening(), self.padding()].concat()
    }

    /// All that comes between the thoughts and the answer.
    pub(crate) fn end(self) -> String {
        [self.padding(), self.closing(), self.gap()].concat()
    }

    /// What templates put between the closing mark and the answer.
    pub(crate) fn gap(self) -> &'static str {
        match self {
            Self::Tags => "\n\n",
            Self::Channel | Self::Brackets => "",
        }
    }
}

/// Whether a reply starts with thoughts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    /// It does not.
    #[default]
    No,
    /// It may open a think block.
    Maybe(ThoughtFormat),
    /// The prompt has opened one.
    Open(ThoughtFormat),
}

impl Thinking {
    /// For the reply to `prompt`, which `template` wrote.
    pub fn after(prompt: &str, template: &ChatTemplate) -> Self {
        let prompt = prompt.trim_end();
        let by_format = ThoughtFormat::ALL.into_iter().find_map(|format| match prompt {
            _ if prompt.ends_with(format.opening()) => Some(Self::Open(format)),
            _ if prompt.ends_with(format.closing()) => Some(Self::No),
            _ => template.source().contains(format.closing()).then_some(Self::Maybe(format)),
        });
        by_format.unwrap_or_default()
    }

    /// Closes a think block that `prompt` has opened, and returns what holds after that.
    pub fn skip(self, prompt: &mut String) -> Self {
        let Self::Open(format) = self else { return self };
        *prompt += &format.end();
        Self::No
    }

    /// Adds to `prompt` the start of a reply that the model is to go on with, and returns what holds after it.
    pub fn begin(self, begun: &Message, prompt: &mut String) -> Self {
        let (Self::Maybe(format) | Self::Open(format)) = self else {
            *prompt += &begun.content;
            return self;
        };
        let is_open = self == Self::Open(format);
        let mut begun = begun.clone();
        if is_open && begun.content.contains(format.closing()) && !begun.content.contains(format.opening()) {
            begun.content.insert_str(0, format.opening());
        }
        let (thought, answer) = begun.thought_and_answer(format);
        if is_open || thought.is_some() {
            if !is_open {
                *prompt += &format.start();
            }
            *prompt += thought.unwrap_or_default();
            if answer.is_empty() && !begun.content.contains(format.closing()) {
                return Self::Open(format);
            }
            *prompt += &format.end();
        } else if answer.is_empty() {
            return self;
        }
        *prompt += answer;
        Self::No
    }
}
