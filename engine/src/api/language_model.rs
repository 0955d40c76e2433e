//! Opens a model, and asks it for replies.

use std::fmt;
use std::path::{Path, PathBuf};

use lanefuse::Device;

use crate::devices::Devices;
use crate::files::{Adapter, ModelFolder, SamplingDefaults};
use crate::generate::{Event, RequestId, Scheduler};
use crate::loader::{CacheBudget, Loaded, Models, ServingOptions};
use crate::text::{Message, Role, Thinking, Tokenizer};
use crate::{Error, Reply, ReplyOptions, Result};

/// How to open a [`LanguageModel`].
///
/// ```no_run
/// # use lanefuse_engine::ModelOptions;
/// # let device = lanefuse::Device::open("auto")?;
/// let model = ModelOptions::new().adapter("my-adapter").ctx_size(4096).open(&device, "Qwen/Qwen3-0.6B")?;
/// # Ok::<(), lanefuse_engine::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "nothing happens until `open`"]
pub struct ModelOptions {
    adapter: Option<PathBuf>,
    ctx_size: Option<usize>,
}

impl ModelOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the LoRA adapter in this folder, as [`FineTune`](crate::FineTune) or peft wrote it.
    pub fn adapter(self, folder: impl Into<PathBuf>) -> Self {
        Self { adapter: Some(folder.into()), ..self }
    }

    /// The most tokens of a prompt and its reply together, for which the cache is allocated. Zero stands for the model's
    /// own limit, and so does any number above that. The default is that limit, up to 16,384.
    pub fn ctx_size(self, tokens: usize) -> Self {
        Self { ctx_size: Some(tokens), ..self }
    }

    /// As [`LanguageModel::open`], with these options.
    pub fn open(&self, device: &Device, model: impl AsRef<Path>) -> Result<LanguageModel> {
        let (model, adapter) = Adapter::resolve(model.as_ref(), self.adapter.as_deref(), true)?;
        let folder = ModelFolder::open(model)?;
        let adapter = adapter.map(|path| Adapter::open_for(&path, &folder)).transpose()?;
        let (tokenizer, sampling) = (folder.adapted_tokenizer(adapter.as_ref())?, folder.sampling_defaults()?);
        let (name, budget) = (folder.name().into(), CacheBudget::for_chat(self.ctx_size, folder.config()));

        // What an earlier model has left in the device's cache would not count as free.
        device.release_cache();
        let models = Models {
            devices: Devices::one(device),
            folder,
            adapter,
            switchable: Vec::new(),
            draft: None,
            options: ServingOptions::new(device),
        };
        let parts = Parts { loaded: models.load(budget)?, tokenizer };
        let running = Running::try_new(parts, |parts| parts.loaded.scheduler(&parts.tokenizer))?;
        Ok(LanguageModel { name, ctx_size: budget.context(), sampling, running, latest: None })
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatMessage(Message);

impl ChatMessage {
    /// Standing instructions, which come first.
    pub fn system(text: impl Into<String>) -> Self {
        Self(Message::new(Role::System, text))
    }

    /// What the person says.
    pub fn user(text: impl Into<String>) -> Self {
        Self(Message::new(Role::User, text))
    }

    /// An earlier reply of the model's.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self(Message::new(Role::Assistant, text))
    }
}

/// A model on a device, with its tokenizer and the cache of one conversation.
///
/// It gives one reply at a time. Where a prompt starts like the last one and its reply, that part comes from the cache,
/// so a conversation is not read anew at every turn. It is `Send`; to share it among threads, put it in a `Mutex`.
pub struct LanguageModel {
    name: String,
    ctx_size: usize,
    sampling: SamplingDefaults,
    running: Running,
    /// The latest reply's request, which is still in the scheduler if that reply was not read to its end.
    latest: Option<RequestId>,
}

/// What a scheduler borrows.
struct Parts {
    loaded: Loaded,
    tokenizer: Tokenizer,
}

self_cell::self_cell!(
    struct Running {
        owner: Parts,
        #[not_covariant]
        dependent: Scheduler,
    }
);

impl LanguageModel {
    /// Loads a model onto `device`. `model` is one of:
    ///
    /// - a folder as transformers saves it;
    /// - a GGUF file;
    /// - an adapter's folder, which names its base model;
    /// - an id on the Hugging Face hub, `owner/name`, or `owner/name:Q4_K_M` for a GGUF file there. It is downloaded into
    ///   the hub's usual cache, and `HF_TOKEN` and `HF_HUB_OFFLINE` are heeded.
    ///
    /// It computes in bf16 on a GPU, and in f32 on the CPU. If the GPU is too small, a part of the model runs on the CPU,
    /// with a warning.
    pub fn open(device: &Device, model: impl AsRef<Path>) -> Result<Self> {
        ModelOptions::new().open(device, model)
    }

    /// The most tokens of a prompt and its reply together.
    pub fn ctx_size(&self) -> usize {
        self.ctx_size
    }

    /// Starts the assistant's next turn after `messages`, which are written in the model's chat template.
    ///
    /// ```no_run
    /// # use lanefuse_engine::{ChatMessage, LanguageModel, ReplyOptions};
    /// # let mut model = LanguageModel::open(&lanefuse::Device::open("auto")?, "Qwen/Qwen3-0.6B")?;
    /// let mut messages = vec![ChatMessage::system("Answer briefly."), ChatMessage::user("Name a prime.")];
    /// let answer = model.chat(&messages, &ReplyOptions::new())?.text()?;
    ///
    /// messages.extend([ChatMessage::assistant(answer), ChatMessage::user("And a larger one?")]);
    /// println!("{}", model.chat(&messages, &ReplyOptions::new())?.text()?);
    /// # Ok::<(), lanefuse_engine::Error>(())
    /// ```
    pub fn chat(&mut self, messages: &[ChatMessage], options: &ReplyOptions) -> Result<Reply<'_>> {
        if messages.is_empty() {
            return Err(Error::Setting("the conversation has no message to reply to".into()));
        }
        let tokenizer = &self.running.borrow_owner().tokenizer;
        let template = tokenizer.template()?;
        let conversation = Vec::from_iter(messages.iter().map(|turn| turn.0.clone())).into();
        let prompt = template.render_history(&conversation, true)?;
        self.start(tokenizer.encode_rendered(&prompt)?, Thinking::after(&prompt, template), options)
    }

    /// Starts the text that follows `prompt`, without a chat template. All of it is [`Piece::Text`](crate::Piece::Text).
    ///
    /// ```no_run
    /// # use lanefuse_engine::{LanguageModel, ReplyOptions};
    /// # let mut model = LanguageModel::open(&lanefuse::Device::open("auto")?, "Qwen/Qwen3-0.6B")?;
    /// println!("{}", model.complete("Once upon a time", &ReplyOptions::new().max_tokens(50))?.text()?);
    /// # Ok::<(), lanefuse_engine::Error>(())
    /// ```
    pub fn complete(&mut self, prompt: &str, options: &ReplyOptions) -> Result<Reply<'_>> {
        self.start(self.running.borrow_owner().tokenizer.encode(prompt)?, Thinking::No, options)
    }

    fn start(&mut self, prompt: Vec<u32>, thinking: Thinking, options: &ReplyOptions) -> Result<Reply<'_>> {
        let request = options.request(prompt, self.sampling)?;
        self.latest = Some(self.running.with_dependent_mut(|_, scheduler| {
            if let Some(id) = self.latest {
                scheduler.cancel(id);
            }
            scheduler.submit(request)
        })?);
        Ok(Reply::new(self, thinking))
    }

    /// Runs one pass for the latest reply.
    pub(crate) fn step(&mut self) -> Vec<(RequestId, Event)> {
        self.running.with_dependent_mut(|_, scheduler| scheduler.step())
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("LanguageModel")
            .field("name", &self.name)
            .field("ctx_size", &self.ctx_size)
            .finish_non_exhaustive()
    }
}
