//! What Mistral's and Phi's tokenizers do beyond their vocabularies, in a folder and through GGUF.

use std::fs;

use lanefuse_engine::export::export;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::text::Tokenizer;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::export::{Gguf, exported, numbered_model};
use crate::fixtures::*;

fn edit(folder: &TempDir, name: &str, change: impl FnOnce(&mut Value)) {
    let path = folder.path().join(name);
    let mut value = fs::read_to_string(&path).unwrap().parse().unwrap();
    change(&mut value);
    write_json(path, &value);
}

/// A model whose last added tokens are `marks`, each with its `rstrip`.
fn with_marks(marks: &[(&str, bool)]) -> TempDir {
    let folder = numbered_model(json!({}), 1.0);
    edit(&folder, "tokenizer.json", |definition| {
        for (token, (text, rstrip)) in definition["added_tokens"].as_array_mut().unwrap().iter_mut().rev().zip(marks) {
            (token["content"], token["rstrip"]) = (json!(text), json!(rstrip));
        }
    });
    folder
}

fn tokenizer_of(folder: &TempDir) -> Tokenizer {
    ModelFolder::open(folder.path()).unwrap().tokenizer().unwrap()
}

#[test]
fn the_tokenizer_and_not_the_folders_name_decides_whether_marks_swallow_space() {
    let phi3 =
        [("<|end|>", true), ("<|user|>", true), ("<|assistant|>", true), ("<|endoftext|>", false), ("<unk>", false)];
    let (plain, without_unknown) = (phi3.map(|(text, _)| (text, false)), &phi3[..4]);
    for (marks, name, expected_name, expected_text) in [
        (&phi3[..], "merged", "merged (phi3)", "<|end|>a"),
        (&phi3, "Phi-3.5-mini", "Phi-3.5-mini", "<|end|>a"),
        (&plain, "phi3-vs-Phi-3", "phi_3-vs-Phi_3", "<|end|>\na"),
        (without_unknown, "phi3", "phi_3", "<|end|>\na"),
    ] {
        let parent = TempDir::new().unwrap();
        let (folder, output) = (parent.path().join(name), parent.path().join("model.gguf"));
        fs::rename(with_marks(marks).path(), &folder).unwrap();
        export(&ModelFolder::open(folder).unwrap(), None, &output, "f32".parse().unwrap()).unwrap();
        assert_eq!(Gguf::read(&output).metadata["general.name"], expected_name);
        let tokenizer = ModelFolder::open(output).unwrap().tokenizer().unwrap();
        assert_eq!(tokenizer.decode(&tokenizer.encode("<|end|>\na").unwrap()).unwrap(), expected_text, "{name}");
    }
}

#[test]
fn mistrals_splitting_expression_is_fixed_on_request() {
    let folder = with_marks(&[("[INST]", false), ("[AVAILABLE_TOOLS]", false), ("[TOOL_CALLS]", false)]);
    edit(&folder, "tokenizer.json", |definition| {
        let split =
            json!({"type": "Split", "pattern": {"Regex": r"\p{L}+|."}, "behavior": "Isolated", "invert": false});
        let bytes = with(definition["pre_tokenizer"].take(), json!({"use_regex": false}));
        definition["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, bytes]});
    });
    // Only Tekken keeps the space with its word, where it merges with the R.
    assert_eq!(tokenizer_of(&folder).encode(" Red").unwrap(), [32, 82, 257]);
    edit(&folder, "tokenizer_config.json", |settings| settings["fix_mistral_regex"] = json!(true));
    assert_eq!(tokenizer_of(&folder).encode(" Red").unwrap(), [256, 257]);
    assert_eq!(exported(&folder, None, "f32").unwrap().metadata["tokenizer.ggml.pre"], "tekken");
}

#[test]
fn a_space_before_the_first_word_alone_is_not_exported_as_one_after_every_mark() {
    let folder = numbered_model(json!({}), 1.0);
    edit(&folder, "tokenizer.json", |definition| {
        let vocabulary = definition["model"]["vocab"].as_object_mut().unwrap();
        let space = vocabulary.remove("Ġ").unwrap();
        vocabulary.insert("▁".into(), space);
        (definition["model"]["merges"], definition["model"]["byte_fallback"]) = (json!([]), json!(true));
        definition["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    });
    let file = || exported(&folder, None, "f32").unwrap().open().unwrap().tokenizer().unwrap();
    for tokenizer in [tokenizer_of(&folder), file()] {
        assert_eq!(tokenizer.encode_rendered("<s>a b</s>c").unwrap(), [258, 97, 32, 98, 259, 99]);
    }
    // Without a template, plain text is what counts.
    edit(&folder, "tokenizer_config.json", |settings| settings["chat_template"] = Value::Null);
    for tokenizer in [tokenizer_of(&folder), file()] {
        assert_eq!(tokenizer.encode_rendered("a b").unwrap(), [32, 97, 32, 98]);
    }
}

#[test]
fn a_processors_template_is_read_if_the_tokenizer_has_none() {
    for (settings, expected) in [(json!({}), LLAMA), (json!({"chat_template": CHATML}), CHATML)] {
        let folder = model_folder(settings);
        write_json(folder.path().join("chat_template.json"), &json!({"chat_template": LLAMA}));
        assert_eq!(tokenizer_of(&folder).template().unwrap().source(), expected);
    }
}
