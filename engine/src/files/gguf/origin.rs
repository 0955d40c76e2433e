//! Who wrote a GGUF file, and from which model.

use std::path::Path;

use crate::formats::gguf::header::{Header, Settings};

/// The hub's id of the model that the file was made from, if it says.
pub(super) fn source_id(settings: &Settings) -> Option<String> {
    let text = |key: &str| settings.get::<&str>(key).ok().flatten();
    let in_url = |key| text(key)?.strip_prefix("https://huggingface.co/").map(|id| id.trim_end_matches('/'));
    let is_id = |id: &&str| id.split('/').count() == 2;
    let named = [
        text("general.source.huggingface.repository"),
        in_url("general.source.repo_url"),
        in_url("general.source.url"),
    ];
    // The converter copies a base model from the model's card, where it may be the one that was fine-tuned into this.
    let letters = |name: &str| name.to_lowercase().replace(|character: char| !character.is_alphanumeric(), "");
    let has_own_name = |id: &&str| id.rsplit('/').next().map(letters) == text("general.name").map(letters);
    let base = in_url("general.base_model.0.repo_url").filter(has_own_name);
    named.into_iter().chain([base]).flatten().find(is_id).map(String::from)
}

/// Whether Ollama's own converter seems to have written it. That puts a model's towers and its layers for multi-token
/// prediction into the same file, and names some tensors otherwise. Ollama keeps a file under its hash.
pub(super) fn is_ollamas(path: &Path, header: &Header) -> bool {
    let is_sign = |name: &str| {
        ["v.", "a.", "mm.", "mtp."].iter().any(|start| name.starts_with(start)) || name.ends_with(".ssm_dt")
    };
    let is_model = header.tensors.iter().any(|tensor| tensor.name.starts_with("blk."));
    let is_blob = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"sha256-"));
    is_model && (is_blob || header.tensors.iter().any(|tensor| is_sign(tensor.name)))
}
