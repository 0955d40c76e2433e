//! `lanefuse serve`: llama-server's flags and routes.

mod foreign_flags;
mod lora;
mod spellings;

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Context, Result, ensure};
use clap::Args;
use lanefuse::Device;
use lanefuse_engine::formats::read_text;
use lanefuse_engine::generate::Vocabulary;
use lanefuse_engine::text::{ChatTemplate, Infiller, Tokenizer};
use serde_json::json;
use tokio::sync::Semaphore;

use self::foreign_flags::ForeignFlags;
use self::lora::{LoraFlags, warn_of_templates};
pub use self::spellings::{from_environment, spell_out};
use super::generate::cache::CacheFlags;
use super::generate::models::ModelFlags;
use crate::global::Global;
use crate::interrupt::Interrupt;
use crate::log;
use crate::sampling::SamplingFlags;
use crate::server::{
    self, AccessFlags, Adapters, EmbeddingFlags, PageFlags, ReasoningFormat, Server, ThinkingFlags, Timeouts,
};

#[derive(Args)]
#[command(args_override_self = true, version, display_name = "lanefuse")]
pub struct Serve {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 for any that is free
    #[arg(long, default_value_t = 8080)]
    port: u16,
    #[command(flatten)]
    access: AccessFlags,
    #[command(flatten)]
    page: PageFlags,
    /// The seconds that a client may be silent within a request, or between two [default: 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// The seconds of silence after which a stream gets a ping; -1 for none
    #[arg(long, value_name = "N", default_value_t = 30, allow_negative_numbers = true)]
    sse_ping_interval: i32,
    /// Add the log to this file too
    #[arg(long, value_name = "FILE")]
    log_file: Option<PathBuf>,
    /// The model's name in replies [default: its file's name]
    #[arg(long, short, value_name = "NAME")]
    alias: Option<String>,
    #[command(flatten)]
    pub budget: CacheFlags,
    /// The most requests that wait for a slot; more get 503
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_queue: u16,
    /// The most tokens in a reply whose request gives no limit; -1 for none
    #[arg(short, long, alias = "predict", value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    n_predict: i64,
    /// A Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    #[command(flatten)]
    thinking: ThinkingFlags,
    /// Where thoughts go
    #[arg(long, value_enum, default_value_t = ReasoningFormat::Deepseek)]
    reasoning_format: ReasoningFormat,
    #[command(flatten)]
    embedding: EmbeddingFlags,
    /// Put the suffix before the prefix in the prompts of /infill
    #[arg(long)]
    spm_infill: bool,
    /// List the devices, and exit
    #[arg(long, exclusive = true)]
    list_devices: bool,
    #[command(flatten)]
    pub models: ModelFlags,
    #[command(flatten)]
    pub lora: LoraFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    pub foreign: ForeignFlags,
}

impl Serve {
    pub fn run(self, global: &Global) -> Result<()> {
        if self.list_devices {
            return list_devices(global);
        }
        self.log_file.as_deref().map(log::copy_to).transpose()?;
        self.foreign.refuse_unsupported()?;
        self.foreign.explain();
        self.sampling.check()?;
        let (access, thinking) = (self.access.access()?, self.thinking.settings()?);
        let listener = TcpListener::bind((self.host.as_str(), self.port))
            .with_context(|| format!("cannot listen on {} at port {}; choose another --port", self.host, self.port))?;
        let address = listener.local_addr()?;
        if !access.has_keys() && !address.ip().is_loopback() {
            tracing::warn!("anyone who can reach {address} can use the model; give an --api-key");
        }

        let mut opened = self.models.open(global)?;
        let embedder = self.embedding.embedder(&mut opened.models.folder)?;
        opened.models.switchable = self.lora.open(&opened.models.folder)?;
        let (budget, (jobs, inbox)) = (self.budget.budget(opened.config())?, mpsc::channel());
        let template = self.template(&opened.tokenizer)?;
        warn_of_templates(&opened.models.switchable, template.as_ref().ok())?;
        let name = self.alias.unwrap_or_else(|| opened.short_name());
        let server = Arc::new(Server {
            template,
            adapters: Adapters::new(&name, &opened.models.switchable, self.lora.choice()?),
            name,
            path: opened.models.folder.name().into(),
            config: opened.config().clone(),
            budget,
            speculates: opened.models.speculates(),
            started: server::now(),
            timeouts: Timeouts::new(self.timeout),
            ping_seconds: self.sse_ping_interval,
            uploads: Default::default(),
            lanes: Default::default(),
            tokenizer: opened.tokenizer.clone(),
            vocabulary: Vocabulary::new(opened.tokenizer.clone()),
            infiller: Infiller::new(opened.tokenizer.clone()).map_err(|error| error.to_string()),
            infill_layout: server::infill_layout(
                budget.context(),
                self.models.batch_size.get(),
                self.n_predict,
                self.spm_infill,
            ),
            embedder,
            thinking,
            reasoning_format: self.reasoning_format,
            sampling: self.sampling.settings(&opened.models.folder)?,
            n_predict: self.n_predict,
            places: Arc::new(Semaphore::new(budget.slots + usize::from(self.max_queue))),
            jobs,
            load: Mutex::default(),
        });
        opened.run(budget, |scheduler| {
            server.publish(scheduler);
            let interrupt = Interrupt::catch("stopping after this step")?;
            let router = server::router(server.clone(), Arc::new(access), &self.page);
            let http = server::listen(listener, router, server.timeouts)?;
            tracing::info!(
                "listening on http://{address} ({} slots of up to {} tokens)",
                budget.slots,
                budget.context()
            );
            server::work(scheduler, &server, &inbox, || interrupt.asked() || http.is_finished());
            ensure!(interrupt.asked(), "the HTTP server has stopped");
            Ok(())
        })
    }

    fn template(&self, tokenizer: &Tokenizer) -> Result<Result<ChatTemplate, String>> {
        let template = match (&self.chat_template_file, tokenizer.template()) {
            (Some(path), _) => {
                let template = tokenizer.template_from(&read_text(path)?);
                // The routes that need no template still work.
                if let Err(problem) = template.sources().check() {
                    tracing::warn!("{}: {problem}", path.display());
                }
                template
            }
            (None, Ok(template)) => template.clone(),
            (None, Err(error)) => return Ok(Err(error.to_string())),
        };
        self.thinking.explain(template.source());
        Ok(Ok(template))
    }
}

fn list_devices(global: &Global) -> Result<()> {
    let open = |name: String| Device::open(&name).ok().map(|device| (name, device.to_string()));
    let gpus = ["hip", "cuda"].into_iter().flat_map(|kind| (0..16).filter_map(move |at| open(format!("{kind}:{at}"))));
    let devices = Vec::from_iter(gpus.chain(open("cpu".into())));
    let listed = Vec::from_iter(devices.iter().map(|(name, about)| json!({"device": name, "description": about})));
    global.report(&listed, || devices.iter().map(|(name, about)| format!("{name:8}{about}\n")).collect())
}
