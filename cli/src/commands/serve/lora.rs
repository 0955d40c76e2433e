//! The flags for adapters that requests choose among.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use lanefuse_engine::files::{ModelFolder, SwitchableAdapter};
use lanefuse_engine::generate::AdapterChoice;
use lanefuse_engine::text::ChatTemplate;

#[derive(Args)]
struct Given {
    /// Adapters that each request may choose among: peft folders or GGUF files. May repeat
    #[arg(long, value_name = "PATH,...", value_delimiter = ',')]
    lora: Vec<PathBuf>,
    /// The same, each with another scale than 1 for requests that make no choice
    #[arg(long, value_name = "PATH:SCALE,...", value_delimiter = ',', value_parser = with_scale)]
    lora_scaled: Vec<(PathBuf, f32)>,
    /// Give requests that make no choice none of those adapters
    #[arg(long)]
    lora_init_without_apply: bool,
}

/// Each adapter's path and first scale. Its id is its place on the command line, whichever flag names it.
pub struct LoraFlags(Vec<(PathBuf, f32)>);

impl LoraFlags {
    /// Reads all but the adapters' weights.
    pub fn open(&self, model: &ModelFolder) -> Result<Vec<SwitchableAdapter>> {
        self.0.iter().map(|(path, _)| Ok(SwitchableAdapter::open(path, model)?)).collect()
    }

    /// For requests that make no choice.
    pub fn choice(&self) -> Result<AdapterChoice> {
        Ok(AdapterChoice::from_scales(&Vec::from_iter(self.0.iter().map(|&(_, scale)| scale)))?)
    }
}

/// All requests get the `served` template, even if their adapter was trained with another.
pub fn warn_of_templates(adapters: &[SwitchableAdapter], served: Option<&ChatTemplate>) -> Result<()> {
    for adapter in adapters {
        if let Some(own) = adapter.chat_template()?
            && served.is_none_or(|served| served.source() != own)
        {
            tracing::warn!(
                "the adapter {} has a chat template of its own, which is not used; to use it for every request, give its \
                 chat_template.jinja as --chat-template-file",
                adapter.path().display()
            );
        }
    }
    Ok(())
}

fn with_scale(text: &str) -> Result<(PathBuf, f32)> {
    match text.rsplit_once(':').map(|(path, scale)| (path, scale.parse::<f32>())) {
        Some((path, Ok(scale))) if scale.is_finite() && !path.is_empty() => Ok((path.into(), scale)),
        _ => bail!("it must be a path, a colon and a finite number, such as adapter.gguf:0.5"),
    }
}

impl FromArgMatches for LoraFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Given { lora, lora_scaled, lora_init_without_apply } = Given::from_arg_matches(matches)?;
        let places = ["lora", "lora_scaled"].into_iter().filter_map(|id| matches.indices_of(id)).flatten();
        let mut all = Vec::from_iter(places.zip(lora.into_iter().map(|path| (path, 1.0)).chain(lora_scaled)));
        all.sort_by_key(|(place, _)| *place);
        let first_scale = |scale| if lora_init_without_apply { 0.0 } else { scale };
        Ok(Self(all.into_iter().map(|(_, (path, scale))| (path, first_scale(scale))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Args for LoraFlags {
    fn augment_args(command: Command) -> Command {
        Given::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Given::augment_args_for_update(command)
    }
}
