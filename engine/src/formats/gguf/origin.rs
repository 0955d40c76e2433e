//! Who wrote a GGUF file, and from which model.

use std::path::Path;

use super::header::{Header, Settings};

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
    let is_same_model = |id: &&str| {
        let (id, name) = (id.to_lowercase(), text("general.name").unwrap_or_default().to_lowercase());
        let is_pretrained = ["base", "pt"].iter().any(|word| id.ends_with(&format!("-{word}")) && !name.contains(word));
        let has_tuning = text("general.finetune").is_none_or(|tuning| id.contains(&tuning.to_lowercase()));
        !is_pretrained && has_tuning && text("general.base_model.1.repo_url").is_none()
    };
    let base = in_url("general.base_model.0.repo_url").filter(is_same_model);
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
