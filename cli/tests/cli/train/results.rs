//! Using what `train` wrote, and the advice that goes with it.

use std::io::Write;
use std::process::Stdio;

use lanefuse::internal::Random;

use super::*;

const LORA: &str = "--lora-r 2 --max-steps 2 --learning-rate 0.1";
const ASK: &str = "--chat --prompt sky --temp 0 -n 6";

#[test]
fn an_adapters_folder_is_a_model_whose_base_its_config_names() {
    let workspace = Workspace::new();
    workspace.json(&format!("{TRAIN} {LORA} --output-dir out"));
    let tokens = |model: &str| workspace.json(&format!("generate {ASK} --model {model}"))["tokens"].clone();
    assert_eq!(tokens("out"), tokens("model --adapter out"));
    assert_ne!(tokens("out"), tokens("model"));

    let message =
        workspace.refused("train --model out --data rows.jsonl --output-dir again", &["an adapter", "merged"]);
    assert!(!message.contains("--adapter"));
    fs::rename(workspace.path("model"), workspace.path("moved")).unwrap();
    workspace.refused(&format!("generate {ASK} --model out"), &["\"model\", which is not there", "--adapter"]);
}

#[test]
fn an_adapter_on_another_model_or_on_its_merged_one_gets_a_warning() {
    let workspace = Workspace::new();
    workspace.json(&format!("{TRAIN} {LORA} --output-dir out"));
    tiny_model::write_model(&workspace.path("other"), json!({}), 2);
    let log = |model: &str| workspace.log(&format!("generate {ASK} --adapter out --model {model}"));
    assert!(!log("./model/").contains("warning"));
    assert!(log("other").contains("warning: the adapter out was trained on \"model\""));
    assert!(log("out/merged").contains("counts twice"));
}

#[test]
fn lora_warns_of_a_token_that_it_cannot_learn() {
    let workspace = Workspace::new();
    assert!(!workspace.log(&format!("{TRAIN} {LORA} --output-dir seen")).contains("cannot teach"));
    let mut random = Random::new(1);
    // `<end>` is token 130, and the rows after it are spare.
    let is_untrained = |name: &str, at: usize| name == "lm_head.weight" && at / 32 >= 130;
    tiny_model::write_weights(&workspace.path("model"), |name, at| {
        if is_untrained(name, at) { 0.1 } else { random.uniform() as f32 }
    });
    let log = workspace.log(&format!("{TRAIN} {LORA} --output-dir unseen"));
    assert!(log.contains("cannot teach this model to write <end>") && log.contains("leaving out --lora-r"), "{log}");
    assert!(
        !workspace.log(&format!("{TRAIN} {LORA} --modules-to-save lm_head --output-dir head")).contains("cannot teach")
    );
    assert!(!workspace.log(&format!("{TRAIN} --max-steps 1 --output-dir full")).contains("cannot teach"));
}

#[test]
fn a_model_that_fits_only_quantised_is_told_so() {
    let workspace = Workspace::new();
    let shape = json!({"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 32});
    tiny_model::write_shape(&workspace.path("large"), shape);
    let fit = "fit --train --model large --dtype bf16 --max-length 128 --memory 1700MiB";
    assert_eq!(workspace.json(fit)["remedies"][0]["change"], "--lora-r 16 --quantize-base q4_k_m");
    assert_eq!(workspace.json(&format!("{fit} --lora-r 16 --quantize-base q4_k_m"))["fits"], true);
}

#[test]
fn chat_has_commands_for_help_and_for_leaving() {
    let workspace = Workspace::new();
    let mut command = workspace.command("chat --model model -n 1 --json");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"/help\nsky\n/bye\ngrass\n").unwrap();
    let output = child.wait_with_output().unwrap();
    let turns: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(Vec::from_iter(turns.iter().map(|turn| &turn["prompt"])), ["sky"]);
    assert!(String::from_utf8(output.stderr).unwrap().contains("/clear starts again"));
}

/// Gemma 3 1B's tokenizer has an image's placeholder, one past the model's last row.
#[test]
fn only_gemma_3s_image_token_may_lack_an_embedding_and_no_row_may_hold_it() {
    let workspace = Workspace::new();
    let write_model = |model_type: &str, token: &str| {
        let config = json!({"model_type": model_type, "vocab_size": 131});
        tiny_model::write_model(&workspace.path("model"), config, 1);
        let path = workspace.path("model/tokenizer_config.json");
        let mut settings = read_json(&path);
        settings["added_tokens_decoder"] = json!({"131": {"content": token, "special": true}});
        fs::write(path, settings.to_string()).unwrap();
    };
    let train = format!("{TRAIN} {LORA} --output-dir");
    for (model_type, token) in [("qwen3", "<image_soft_token>"), ("gemma3_text", "<other>")] {
        write_model(model_type, token);
        workspace.refused(&format!("{train} refused"), &["132 ids", "`vocab_size` is 131"]);
    }
    write_model("gemma3_text", "<image_soft_token>");
    workspace.log(&format!("{train} tuned"));
    assert!(workspace.path("tuned/adapter_model.safetensors").exists());

    workspace.write_rows("rows.jsonl", &[("sky", "blue"), ("<image_soft_token>", "a cat")]);
    workspace.refused(&format!("{train} image --dry-run"), &["line 2", "no embedding for <image_soft_token>"]);
}

#[test]
fn the_log_says_which_of_long_ropes_factors_are_in_use() {
    let (workspace, short, long) = (Workspace::new(), [1; 8], [2; 8]);
    let rope = json!({"rope_type": "longrope", "short_factor": short, "long_factor": long,
                      "original_max_position_embeddings": 256});
    tiny_model::write_model(&workspace.path("model"), json!({"rope_scaling": rope}), 1);
    let log = workspace.log(&format!("{TRAIN} {LORA} --output-dir out"));
    assert!(log.contains("LongRoPE uses its short factors: the longest row"), "{log}");
    for (tokens, factors) in [(6, "short factors"), (300, "long factors")] {
        let log = workspace.log(&format!("generate --model out --prompt sky --temp 0 -n {tokens}"));
        assert!(log.contains(factors), "{log}");
    }
}

#[test]
fn export_warns_of_what_changes_a_models_tokens() {
    let (workspace, folder) = (Workspace::new(), crate::fixtures::model_folder(json!({})));
    fs::rename(folder.path(), workspace.path("shape")).unwrap();
    let export = "export --model shape --random-weights --output model.gguf --overwrite";
    assert!(!workspace.log(export).contains("warning"));

    let path = workspace.path("shape/tokenizer.json");
    let mut definition = read_json(&path);
    for (at, mark) in (2..).zip(["[INST]", "[AVAILABLE_TOOLS]", "[TOOL_CALLS]"]) {
        definition["added_tokens"][at]["content"] = json!(mark);
    }
    definition["added_tokens"][2]["lstrip"] = json!(true);
    let qwen = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    definition["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": qwen}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
    ]});
    crate::fixtures::write_json(path, &definition);
    let log = workspace.log(export);
    assert!(log.contains("1 of the added tokens, such as [INST],") && log.contains("fix_mistral_regex"), "{log}");
}
