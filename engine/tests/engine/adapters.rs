//! peft's adapters.

use lanefuse::DType;
use lanefuse_engine::Result;
use lanefuse_engine::files::{Adapter, LoraConfig};
use lanefuse_engine::formats::{TensorSpec, write_safetensors};
use serde_json::{Value, json};

use crate::fixtures::*;

fn read(changes: Value) -> Result<LoraConfig> {
    let folder = tempfile::tempdir().unwrap();
    let options = json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "up_proj"],
        "bias": "none", "init_lora_weights": true, "use_dora": false, "loftq_config": {}, "qalora_group_size": 16,
        "some_later_option": null,
    });
    write_json(folder.path().join("adapter_config.json"), &with(options, changes));
    // What is read must survive being written.
    LoraConfig::read(folder.path())?.write(folder.path(), "base")?;
    LoraConfig::read(folder.path())
}

#[test]
fn options_choose_modules_ranks_and_scales() {
    let modules =
        ["model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.q_proj", "model.layers.1.mlp.up_proj", "lm_head"];
    let on = Some((4, 2.0));
    let cases = [
        (json!({}), [on, on, on, None]),
        (json!({"target_modules": ["proj"]}), [None; 4]),
        (json!({"target_modules": "all-linear"}), [on, on, on, None]),
        (json!({"target_modules": r".*\.1\.(?!mlp).*"}), [None, on, None, None]),
        (json!({"target_modules": "q_proj"}), [None; 4]),
        (json!({"exclude_modules": ["1.self_attn.q_proj"]}), [on, None, on, None]),
        (json!({"layers_to_transform": 1, "layers_pattern": "layers"}), [None, on, on, None]),
        (json!({"layers_to_transform": [0], "use_rslora": true}), [Some((4, 4.0)), None, None, None]),
        (
            json!({"rank_pattern": {"^model.layers.0.*": 2, "q_proj": 16}, "alpha_pattern": {"up_proj": 1}}),
            [Some((2, 4.0)), Some((16, 0.5)), Some((4, 0.25)), None],
        ),
    ];
    for (changes, expected) in cases {
        let config = read(changes.clone()).unwrap();
        assert_eq!(modules.map(|module| config.rank_and_scale(module)), expected, "{changes}");
    }
}

#[test]
fn other_options_are_refused_by_name() {
    let refused = json!({
        "use_dora": true, "bias": "all", "modules_to_save": ["score"], "init_lora_weights": "pissa",
        "peft_type": "IA3", "task_type": "SEQ_CLS", "target_modules": "(", "some_later_option": 3, "lora_bias": true,
    });
    for (key, value) in refused.as_object().unwrap() {
        assert_refused(read(json!({key: value})), &["adapter_config.json", key]);
    }
    assert_refused(LoraConfig::new(0, 8.0, 0.0, &["q_proj"]), &["rank is 0"]);
    assert_refused(LoraConfig::new(4, 8.0, 1.0, &["q_proj"]), &["dropout is 1"]);
}

#[test]
fn an_adapter_must_fit_its_model() {
    let folder = tempfile::tempdir().unwrap();
    let module = "model.layers.1.self_attn.k_proj";
    let specs = Adapter::tensor_names(module).into_iter().zip([[2, 16], [8, 2]]);
    let specs = Vec::from_iter(specs.map(|(name, shape)| TensorSpec { name, dtype: DType::F32, shape: shape.into() }));
    write_safetensors(&folder.path().join(Adapter::WEIGHTS_FILE), &specs, |i| Ok(vec![0; specs[i].bytes()])).unwrap();
    let model = crate::config::read(json!({})).unwrap();
    let open = |rank, target| {
        LoraConfig::new(rank, 6.0, 0.0, &[target]).unwrap().write(folder.path(), "base").unwrap();
        Adapter::open(folder.path(), &model)
    };
    let adapter = open(2, module).unwrap();
    let scales =
        model.projections(1).into_iter().map(|projection| adapter.get(&projection).unwrap().map(|lora| lora.scale));
    assert_eq!(Vec::from_iter(scales), [None, Some(3.0), None, None, None, None, None]);
    assert_refused(open(4, module), &["lora_A", "[2, 16]"]);
    assert_refused(open(2, "k_proj"), &["layers.0.self_attn.k_proj.lora_A", "missing"]);
    assert_refused(open(2, "lm_head"), &["layers.1.self_attn.k_proj.lora_A", "is not LoRA on a projection"]);
}
