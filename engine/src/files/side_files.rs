//! The files that go beside saved weights: the config, the tokenizer and its templates.

use std::fs;
use std::path::Path;

use lanefuse::DType;
use serde_json::json;

use super::ModelFolder;
use super::folder::{GENERATION_CONFIG, SPECIAL_TOKENS, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, named_template};
use crate::formats::json::{self, Object};
use crate::formats::{CONFIG, atomic};
use crate::text::{ChatTemplate, TemplateSources};
use crate::{Error, Result};

/// Their contents, held in memory, so that a long run does not depend on its base model's folder staying where it was.
#[derive(Default)]
pub struct SideFiles(Vec<(String, Vec<u8>)>);

impl SideFiles {
    /// Writes them into `folder`.
    pub fn write(&self, folder: &Path) -> Result<()> {
        self.0.iter().try_for_each(|(name, bytes)| atomic::write_bytes(&folder.join(name), bytes))
    }

    /// Has the config say that the head is not the embedding.
    pub(crate) fn untie_head(&mut self) {
        let Some(at) = self.0.iter().position(|(name, _)| name == CONFIG) else { return };
        let mut config: Object = serde_json::from_slice(&self.0.remove(at).1).expect("`add_json` wrote it");
        config.insert("tie_word_embeddings".into(), false.into());
        self.add_json(CONFIG, config);
    }

    fn add(&mut self, name: &str, bytes: impl Into<Vec<u8>>) {
        self.0.push((name.into(), bytes.into()));
    }

    fn add_json(&mut self, name: &str, settings: Object) {
        self.add(name, format!("{:#}\n", json!(settings)));
    }

    fn add_templates(&mut self, template: &ChatTemplate) {
        self.add(TEMPLATE, template.source());
        template.sources().others().for_each(|(name, source)| self.add(&named_template(name), source));
    }
}

impl ModelFolder {
    /// All that a model's folder holds besides its weights, which are of `dtype`. A `template` replaces the model's own.
    pub fn side_files(&self, dtype: DType, template: Option<&ChatTemplate>) -> Result<SideFiles> {
        let mut config = self.text_config()?;
        config.insert("dtype".into(), crate::formats::stored_names(dtype).1.into());
        if let Some(older_spelling) = config.get_mut("torch_dtype") {
            *older_spelling = crate::formats::stored_names(dtype).1.into();
        }
        let (mut files, mut generation) = (SideFiles::default(), self.object(GENERATION_CONFIG)?);
        if self.has_tokenizer()? {
            files = self.tokenizer_files(template)?;
            // A base model learns to end its replies with the template's token, which its own settings do not list.
            match self.tokenizer()?.stop_tokens() {
                [] => None,
                [id] => generation.insert("eos_token_id".into(), json!(id)),
                ids => generation.insert("eos_token_id".into(), json!(ids)),
            };
        }
        if !generation.is_empty() {
            files.add_json(GENERATION_CONFIG, generation);
        }
        files.add_json(CONFIG, config);
        Ok(files)
    }

    /// The tokenizer's files alone, as an adapter's folder has them. A `template` replaces the model's own.
    pub fn tokenizer_files(&self, template: Option<&ChatTemplate>) -> Result<SideFiles> {
        let mut files = SideFiles::default();
        if self.is_gguf() {
            // The rest is in the file, and in the folder that it was made from.
            template.into_iter().for_each(|template| files.add_templates(template));
            return Ok(files);
        }
        for name in [TOKENIZER, SPECIAL_TOKENS] {
            if let Some(path) = self.file(name)? {
                files.add(name, json::read_text(&path)?);
            }
        }
        // Converters of SentencePiece models look for this beside tokenizer.json.
        if let Some(path) = self.file("tokenizer.model")? {
            files.add("tokenizer.model", fs::read(&path).map_err(Error::io("read", &path))?);
        }
        let mut settings = self.object(TOKENIZER_CONFIG)?;
        // A model's own class makes transformers rebuild the splitting rules, not always as tokenizer.json has them.
        settings.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
        let tokenizer = self.tokenizer()?;
        if let Some(template) = template.or(tokenizer.template().ok()) {
            // Readers differ in which of the two places they look at.
            files.add_templates(template);
            let named = [(TemplateSources::DEFAULT, template.source())].into_iter().chain(template.sources().others());
            let named = Vec::from_iter(named.map(|(name, source)| json!({"name": name, "template": source})));
            settings
                .insert("chat_template".into(), if named.len() > 1 { named.into() } else { template.source().into() });
        }
        files.add_json(TOKENIZER_CONFIG, settings);
        Ok(files)
    }
}
