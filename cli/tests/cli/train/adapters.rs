//! QLoRA, saved modules, and LoRA on routed experts. The peers' tests hold their numbers to peft's.

use super::*;

const LORA: &str = "--lora-r 4 --max-steps 2 --learning-rate 1e-2";

impl Workspace {
    /// With a `model` that has routed experts, and a head that is its embedding.
    pub(super) fn with_experts() -> Self {
        let (workspace, shape) = (
            Self::new(),
            json!({
                "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
                "norm_topk_prob": true, "tie_word_embeddings": true,
            }),
        );
        tiny_model::write_model(&workspace.path("model"), shape, 1);
        workspace
    }
}

#[test]
fn what_cannot_be_trained_is_refused_with_its_cause() {
    let workspace = Workspace::with_experts();
    for (flags, parts) in [
        ("--load-in-4bit", &["--quantize-base", "--lora-r"][..]),
        ("--modules-to-save lm_head", &["--modules-to-save", "--lora-r"]),
        ("--lora-r 4 --modules-to-save norm", &["\"norm\"", "embed_tokens, lm_head"]),
        ("--lora-r 4 --lora-targets gate", &["only one of", "gate_proj and up_proj"]),
        ("--lora-r 4 --lora-targets experts --lora-dropout 0.1", &["routed experts", "--lora-dropout"]),
        ("--lora-r 4 --lora-targets experts.w1", &["no projection", "o_proj, experts"]),
    ] {
        workspace.refused(&format!("{TRAIN} {flags} --output-dir out"), parts);
    }
    tiny_model::write_weights(
        &workspace.path("model"),
        |name, _| if name.contains("1.mlp.experts") { 1e6 } else { 0.1 },
    );
    let parts = ["model.safetensors", "layers.1.mlp.experts", "cannot be quantised"];
    workspace.refused(&format!("{TRAIN} {LORA} --load-in-4bit --output-dir out"), &parts);

    fs::remove_file(workspace.path("model/tokenizer.json")).unwrap();
    workspace.log("export --model model --random-weights --type q8_0 --output model.gguf");
    workspace.refused("fit --train --model model.gguf --lora-r 4 --load-in-4bit", &["quantised already"]);
}

#[test]
fn all_linear_in_a_list_of_projections_gets_one_warning() {
    let workspace = Workspace::with_experts();
    let run = |targets: &str| {
        let log = workspace.log(&format!("{TRAIN} {LORA} --lora-targets {targets} --no-merge --output-dir {targets}"));
        let config = std::fs::read_to_string(workspace.path(targets).join("adapter_config.json")).unwrap();
        (log.matches("give it alone").count(), config.contains("k_proj"))
    };
    assert_eq!(run("all-linear,q_proj"), (1, false));
    assert_eq!(run("all-linear,experts"), (0, true));
    assert_eq!(run("all-linear,all-linear"), (0, true));
}

#[test]
fn a_run_resumes_only_on_the_same_base_and_modules() {
    let (workspace, run) = (Workspace::new(), format!("{TRAIN} {LORA} --output-dir out --resume-from-checkpoint"));
    workspace.log(&format!("{run} --load-in-4bit --modules-to-save lm_head,embed_tokens"));
    workspace.log(&format!("{run} --quantize-base q4_k_m --modules-to-save embed_tokens,lm_head"));
    workspace.refused(&run, &["--quantize-base was \"q4_k_m\"", "--modules-to-save was"]);
}

#[test]
fn the_reference_of_dpo_has_neither_the_adapters_nor_the_saved_modules() {
    let (workspace, flags) =
        (Workspace::with_experts(), "--lora-targets experts --modules-to-save embed_tokens,lm_head");
    workspace.write_pairs();
    let run = "train --model model --data pairs.jsonl --objective dpo --max-steps 3 --logging-steps 1";
    workspace.log(&format!("{run} {flags} --lora-r 4 --learning-rate 0 --output-dir start"));
    let losses = |flags: &str| {
        let log = workspace.json(&format!("{run} --learning-rate 1e-2 {flags}"))["log_history"].clone();
        Vec::from_iter(log.as_array().unwrap().iter().map(|entry| entry["loss"].as_f64().unwrap()))
    };
    // A run that goes on from an adapter computes its reference ahead, and does not turn the adapter off for it.
    let (ours, expected) =
        (losses(&format!("{flags} --lora-r 4 --output-dir fresh")), losses("--adapter start --output-dir ahead"));
    assert!(ours[2] < 0.9 * ours[0], "{ours:?}");
    assert!(ours.iter().zip(&expected).all(|(ours, expected)| (ours - expected).abs() < 1e-4), "{ours:?} {expected:?}");
}

#[test]
fn dpo_starts_at_its_reference_with_saved_modules_on_a_quantised_base() {
    let workspace = Workspace::new();
    workspace.write_pairs();
    let run = "train --model model --data pairs.jsonl --objective dpo --max-steps 1 --lora-r 4 --output-dir out";
    let log = &workspace.json(&format!("{run} --load-in-4bit --modules-to-save embed_tokens,lm_head"))["log_history"];
    assert!(log[0]["rewards/chosen"].as_f64().unwrap().abs() < 1e-5, "{log}");
}

#[test]
#[cfg(all(feature = "sim", target_os = "linux"))]
fn saved_modules_that_do_not_fit_are_named() {
    let flags = "--train --device sim:gfx1201 --max-length 2048 --load-in-4bit --lora-r 16 --memory 8GiB";
    let plan = Workspace::new().fit("qwen3-8b", &format!("{flags} --modules-to-save embed_tokens,lm_head"));
    assert!(plan["remedies"][0]["change"].as_str().unwrap().contains("--modules-to-save"), "{plan}");
}

#[test]
#[cfg(all(feature = "sim", target_os = "linux"))]
fn an_adapter_of_experts_gives_the_merged_models_tokens_wherever_the_experts_are() {
    let workspace = Workspace::with_experts();
    let flags = "--lora-r 3 --lora-targets experts --modules-to-save lm_head --max-steps 20 --learning-rate 1e-2";
    workspace.log(&format!("{TRAIN} {flags} --output-dir out"));
    let tokens = |flags: &str| {
        workspace.json(&format!("generate --dtype f32 --chat --prompt sky -n 6 --temp 0 {flags}"))["tokens"].clone()
    };
    let expected = tokens("--model out/merged");
    assert_ne!(tokens("--model model"), expected);
    for place in ["", "--cpu-moe", "--n-gpu-layers 1"] {
        assert_eq!(tokens(&format!("--model out --device sim:gfx1031 {place}")), expected, "{place}");
    }
}

#[test]
#[cfg(all(feature = "sim", target_os = "linux"))]
fn real_shapes_fit_with_a_quantised_base() {
    let (workspace, flags) = (Workspace::new(), "--train --device sim:gfx1201 --max-length 2048 --load-in-4bit");
    for (shape, lora) in [
        ("qwen3-8b", "--lora-r 16 --memory 7.5GB"),
        ("qwen3.5-35b-a3b", "--lora-r 4 --lora-targets all-linear,experts --memory 26GiB"),
    ] {
        let plan = workspace.fit(shape, &format!("{flags} {lora}"));
        assert_eq!(plan["fits"], true, "{plan}");
    }
}
