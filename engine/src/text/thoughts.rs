//! Where a reply's thoughts start and end.

use super::{ChatTemplate, Message, harmony};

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
    /// gpt-oss: `<|channel|>analysis<|message|>...<|end|>`.
    Harmony,
}

impl ThoughtFormat {
    pub(crate) const ALL: [Self; 4] = [Self::Harmony, Self::Tags, Self::Channel, Self::Brackets];

    /// The one that `template` knows, if any.
    pub(crate) fn of(template: &ChatTemplate) -> Option<Self> {
        template.traits().thought_format
    }

    /// The one whose mark is in a template's `source`.
    pub(super) fn in_source(source: &str) -> Option<Self> {
        let mark = |format: Self| if format.has_own_closing() { format.closing() } else { format.opening() };
        Self::ALL.into_iter().find(|&format| source.contains(mark(format)))
    }

    /// Whether the closing mark ends nothing but thoughts. Harmony's ends any message, and Phi's turns too.
    pub(super) fn has_own_closing(self) -> bool {
        self != Self::Harmony
    }

    pub(crate) fn opening(self) -> &'static str {
        match self {
            Self::Tags => "<think>",
            Self::Channel => "<|channel>thought",
            Self::Brackets => "[THINK]",
            Self::Harmony => "<|channel|>analysis<|message|>",
        }
    }

    pub(crate) fn closing(self) -> &'static str {
        match self {
            Self::Tags => "</think>",
            Self::Channel => "<channel|>",
            Self::Brackets => "[/THINK]",
            Self::Harmony => harmony::END,
        }
    }

    /// What templates put between the thoughts and each of their marks.
    fn padding(self) -> &'static str {
        match self {
            Self::Tags | Self::Channel => "\n",
            Self::Brackets | Self::Harmony => "",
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

    /// What ends the thoughts, and leaves the model free to answer or to call a tool.
    pub(crate) fn interruption(self) -> String {
        if self == Self::Harmony { [self.closing(), harmony::ASSISTANT].concat() } else { self.end() }
    }

    /// What templates put between the closing mark and the answer.
    pub(crate) fn gap(self) -> &'static str {
        match self {
            Self::Tags => "\n\n",
            Self::Channel | Self::Brackets => "",
            Self::Harmony => "<|start|>assistant<|channel|>final<|message|>",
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
    /// It must not, and the format's marks still come before its answer or its call. Only Harmony has such marks.
    Closed(ThoughtFormat),
}

impl Thinking {
    /// For the reply to `prompt`, which `template` wrote.
    pub fn after(prompt: &str, template: &ChatTemplate) -> Self {
        let prompt = prompt.trim_end();
        let by_format = ThoughtFormat::ALL.into_iter().find_map(|format| match prompt {
            _ if prompt.ends_with(format.opening()) => Some(Self::Open(format)),
            _ if prompt.ends_with(harmony::FINAL) => Some(Self::No),
            _ if prompt.ends_with(format.closing()) && format.has_own_closing() => Some(Self::No),
            _ => (ThoughtFormat::of(template) == Some(format)).then_some(Self::Maybe(format)),
        });
        by_format.unwrap_or_default()
    }

    /// The format of the marks that the reply may have.
    pub fn format(self) -> Option<ThoughtFormat> {
        match self {
            Self::No => None,
            Self::Maybe(format) | Self::Open(format) | Self::Closed(format) => Some(format),
        }
    }

    /// Closes a think block that `prompt` has opened, and returns what holds after that. Harmony's templates have no
    /// switch and open no block, so there the prompt gets an empty one.
    pub fn skip(self, prompt: &mut String) -> Self {
        match self {
            Self::Maybe(format @ ThoughtFormat::Harmony) if prompt.ends_with(harmony::ASSISTANT) => {
                *prompt += format.opening();
                Self::Open(format).skip(prompt)
            }
            Self::Maybe(format @ ThoughtFormat::Harmony) => Self::Closed(format),
            Self::Open(format @ ThoughtFormat::Harmony) => {
                prompt.extend([format.closing(), harmony::ASSISTANT]);
                Self::Closed(format)
            }
            Self::Open(format) => {
                *prompt += &format.end();
                Self::No
            }
            _ => self,
        }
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
        } else if format == ThoughtFormat::Harmony {
            *prompt += harmony::FINAL;
        }
        *prompt += answer;
        Self::No
    }
}
