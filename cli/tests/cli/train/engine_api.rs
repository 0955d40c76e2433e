//! The engine's promised API gives what the command does.

use std::ops::ControlFlow;

use lanefuse::Device;
use lanefuse_engine::{ChatMessage, FineTune, LanguageModel, ReplyOptions};

use super::Workspace;

impl Workspace {
    /// Adapters name their base by the path that they were given, so the command gets the same one as the API.
    fn train_both_ways(&self, device: &str, flags: &str, set: fn(FineTune) -> FineTune) {
        let model = self.path("model");
        self.log(&format!(
            "train --device {device} --model {} --data rows.jsonl --output-dir command {flags}",
            model.display()
        ));
        let fine_tune = set(FineTune::new(model, self.path("rows.jsonl"), self.path("api")));
        fine_tune.run(&Device::open(device).unwrap(), |_| ControlFlow::Continue(())).unwrap();
        let (command, api) = (self.files("command"), self.files("api"));
        assert!(command.keys().eq(api.keys()) && api.len() > 8, "{:?}", api.keys());
        command.iter().for_each(|(name, bytes)| assert!(*bytes == api[name], "{} differs", name.display()));
    }
}

#[test]
fn the_defaults_write_the_same_files() {
    Workspace::new().train_both_ways("cpu", "", |fine_tune| fine_tune);
}

#[test]
fn each_setting_is_its_flag() {
    let flags =
        "--lora-r 4 --learning-rate 0.01 --num-train-epochs 6 --per-device-train-batch-size 2 --max-length 9 --seed 3";
    Workspace::new().train_both_ways("cpu", flags, |fine_tune| {
        fine_tune
            .lora_r(4)
            .learning_rate(0.01)
            .num_train_epochs(6.0)
            .per_device_train_batch_size(2)
            .max_length(9)
            .seed(3)
    });
}

#[test]
#[cfg(all(feature = "sim", target_os = "linux", target_arch = "x86_64"))]
fn a_simulated_gpu_trains_and_replies_alike() {
    let workspace = Workspace::new();
    workspace.train_both_ways("sim:gfx1151", "--max-steps 1", |fine_tune| fine_tune.max_steps(1));
    let command = workspace.json("generate --device sim:gfx1151 --model api --prompt sky -n 4 --temp 0");
    let options = lanefuse_engine::ModelOptions::new().ctx_size(7);
    let mut model = options.open(&Device::open("sim:gfx1151").unwrap(), workspace.path("api")).unwrap();
    let text = model.complete("sky", &ReplyOptions::new().temperature(0.0)).unwrap().text().unwrap();
    assert!(!text.is_empty() && command["text"] == text, "{text:?}: {command}");
}

#[test]
fn replies_are_those_of_generate() {
    let workspace = Workspace::new();
    let usual = || ReplyOptions::new().max_tokens(30).seed(5);
    let mut replies = Vec::new();
    for (flags, options) in [
        ("", usual()),
        ("--temp 1.5", usual().temperature(1.5)),
        ("--top-k 3", usual().top_k(3)),
        ("--top-p 0.5", usual().top_p(0.5)),
        ("--min-p 0.5", usual().min_p(0.5)),
        ("--repeat-penalty 2", usual().repeat_penalty(2.0)),
    ] {
        let command =
            |mode| workspace.json(&format!("generate --model model --prompt sky -n 30 --seed 5 {mode} {flags}"));
        let mut model = LanguageModel::open(&Device::cpu(), workspace.path("model")).unwrap();
        let plain = model.complete("sky", &options).unwrap().text().unwrap();
        let chat = model.chat(&[ChatMessage::user("sky")], &options).unwrap().text().unwrap();
        assert_eq!([&command("")["text"], &command("--chat")["text"]], [&plain, &chat], "{flags}");
        assert!(!replies.contains(&plain), "{flags} changes nothing");
        replies.push(plain);
    }
}
