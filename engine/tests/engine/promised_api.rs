//! The API that the crate's documentation shows. The command's tests compare it with the command.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::{fs, thread};

use lanefuse::Device;
use lanefuse::internal::Random;
use lanefuse_engine::architecture::FileType;
use lanefuse_engine::export::export;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::{
    ChatMessage, Error, FineTune, FinishReason, LanguageModel, ModelOptions, Piece, ReplyOptions, Result, TrainingEnd,
};
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::{THINKING, assert_refused, chat, config, model_folder, with, write_json};
use crate::tiny_model::{write_shape, write_weights};

const FACTS: [(&str, &str); 3] = [("sky", "blue"), ("grass", "green"), ("snow", "white")];

/// A folder with a tiny `model`, and `rows.json` of conversations.
struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        let workspace = Self(TempDir::new().unwrap());
        write_shape(&workspace.path("model"), json!({"max_position_embeddings": 256}));
        // Rows of zeros for all but the 128 characters, so that before training the likeliest token is a character.
        let (mut random, characters) = (Random::new(1), 128 * 32);
        write_weights(&workspace.path("model"), |name, at| {
            if name == "lm_head.weight" && at >= characters { 0.0 } else { random_weight(name, &mut random) }
        });
        let rows = FACTS.map(|(question, answer)| chat(&[("user", question), ("assistant", answer)]));
        write_json(workspace.path("rows.json"), &json!(rows));
        workspace
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn open(&self, name: &str) -> LanguageModel {
        LanguageModel::open(&Device::cpu(), self.path(name)).unwrap()
    }

    fn fine_tune(&self, output: &str) -> FineTune {
        FineTune::new(self.path("model"), self.path("rows.json"), self.path(output)).learning_rate(1e-2)
    }
}

fn random_weight(name: &str, random: &mut Random) -> f32 {
    f32::from(name.contains("norm")) + (random.uniform() as f32 - 0.5) / 2.0
}

fn run(fine_tune: &FineTune) -> Result<TrainingEnd> {
    fine_tune.run(&Device::cpu(), |_| ControlFlow::Continue(()))
}

fn greedy() -> ReplyOptions {
    ReplyOptions::new().temperature(0.0).max_tokens(12)
}

fn answers(model: &mut LanguageModel) -> [String; 3] {
    FACTS.map(|(question, _)| model.chat(&[ChatMessage::user(question)], &greedy()).unwrap().text().unwrap())
}

#[test]
fn a_fine_tuned_model_gives_what_it_was_taught() {
    let (workspace, taught) = (Workspace::new(), FACTS.map(|(_, answer)| answer));
    assert_ne!(answers(&mut workspace.open("model")), taught);
    let mut steps = Vec::new();
    let end = workspace.fine_tune("full").max_steps(60).run(&Device::cpu(), |step| {
        steps.push(step.clone());
        ControlFlow::Continue(())
    });
    assert_eq!(end.unwrap(), TrainingEnd::Finished);
    assert!(steps.iter().map(|step| (step.step, step.total_steps)).eq((1..=60).map(|step| (step, 60))));
    assert!(steps[59].loss < steps[0].loss / 20.0, "{steps:?}");

    let mut model = workspace.open("full");
    assert_eq!(answers(&mut model), taught);
    let mut reply = model.chat(&[ChatMessage::user("sky")], &greedy()).unwrap();
    assert_eq!((reply.next().unwrap().unwrap(), reply.finish_reason()), (Piece::Text("b".into()), None));
    assert_eq!((reply.text().unwrap(), reply.finish_reason()), ("lue".into(), Some(FinishReason::End)));
    assert!(reply.next().is_none());
}

#[test]
fn an_adapter_opens_beside_its_base_or_by_its_own_folder() {
    let workspace = Workspace::new();
    run(&workspace.fine_tune("lora").lora_r(8).max_steps(10)).unwrap();
    let beside = ModelOptions::new().adapter(workspace.path("lora")).open(&Device::cpu(), workspace.path("model"));
    let adapted = answers(&mut beside.unwrap());
    assert_ne!(adapted, answers(&mut workspace.open("model")));
    assert_eq!(adapted, answers(&mut workspace.open("lora")));
    assert_eq!(adapted, answers(&mut workspace.open("lora/merged")));
}

#[test]
fn a_stopped_run_resumes_to_the_same_bits() {
    let workspace = Workspace::new();
    let fine_tune = |output| workspace.fine_tune(output).max_steps(6).per_device_train_batch_size(2);
    run(&fine_tune("whole")).unwrap();

    let stop_at_two = |step| if step == 2 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    let end = fine_tune("parts").run(&Device::cpu(), |step| stop_at_two(step.step)).unwrap();
    let TrainingEnd::Stopped { checkpoint, .. } = end else { panic!("{end:?}") };
    assert_eq!(checkpoint, workspace.path("parts/checkpoint-2"));
    assert!(!workspace.path("parts/model.safetensors").exists());
    LanguageModel::open(&Device::cpu(), checkpoint).unwrap();

    assert_refused(run(&fine_tune("parts")), &["is not empty", "resume_from_checkpoint"]);
    let resumed = fine_tune("parts").resume_from_checkpoint(true);
    assert_refused(run(&resumed.clone().seed(7)), &["seed"]);
    let mut steps = Vec::new();
    let end = resumed.run(&Device::cpu(), |step| {
        steps.push(step.step);
        ControlFlow::Continue(())
    });
    assert_eq!((end.unwrap(), steps), (TrainingEnd::Finished, vec![3, 4, 5, 6]));
    let weights = |output| fs::read(workspace.path(output).join("model.safetensors")).unwrap();
    assert!(weights("parts") == weights("whole"));
}

#[test]
fn a_reply_that_was_left_does_not_reach_the_next() {
    let mut model = Workspace::new().open("model");
    let expected = model.complete("abc", &greedy()).unwrap().text().unwrap();
    assert_eq!(expected.len(), 12);
    for pieces in [0, 1, 3] {
        assert_eq!(model.complete("xyz", &greedy()).unwrap().take(pieces).count(), pieces);
        assert_eq!(model.complete("abc", &greedy()).unwrap().text().unwrap(), expected);
    }
}

#[test]
fn a_reply_says_which_limit_ended_it() {
    let workspace = Workspace::new();
    let open = |tokens| ModelOptions::new().ctx_size(tokens).open(&Device::cpu(), workspace.path("model")).unwrap();
    assert_eq!([0, 8, 1000].map(|tokens| open(tokens).ctx_size()), [256, 8, 256]);
    let mut model = open(8);
    for (most, length, reason) in
        [(0, 0, FinishReason::MaxTokens), (2, 2, FinishReason::MaxTokens), (100, 5, FinishReason::ContextFull)]
    {
        let mut reply = model.complete("abc", &greedy().max_tokens(most)).unwrap();
        assert_eq!((reply.text().unwrap().len(), reply.finish_reason()), (length, Some(reason)));
    }
    let error = model.complete("abcdefgh", &greedy()).unwrap_err();
    assert!(error.is_prompt_too_long() && !error.is_out_of_memory(), "{error}");
}

#[test]
fn the_models_own_sampling_settings_hold_unless_others_are_given() {
    let workspace = Workspace::new();
    let text = |model: &mut LanguageModel, options: ReplyOptions| {
        model.complete("abc", &options.max_tokens(40)).unwrap().text().unwrap()
    };
    let (model, hot) = (&mut workspace.open("model"), ReplyOptions::new().temperature(2.0));
    let (likeliest, drawn) = (text(model, greedy()), text(model, hot.clone().seed(1)));
    assert!(drawn != likeliest && drawn != text(model, hot.clone().seed(2)));
    assert!((0..8).any(|_| text(model, hot.clone()) != text(model, hot.clone())));

    write_json(workspace.path("model/generation_config.json"), &json!({"do_sample": false}));
    let model = &mut workspace.open("model");
    assert_eq!([text(model, ReplyOptions::new()), text(model, hot.seed(1))], [likeliest, drawn]);
}

/// A model with a byte-level tokenizer and a template with think blocks, which has learnt one reply.
fn thinking_model(workspace: &Workspace) -> PathBuf {
    let base = model_folder(json!({"chat_template": THINKING}));
    let wider = json!({"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1});
    write_json(base.path().join("config.json"), &with(config(), wider));
    let mut random = Random::new(1);
    write_weights(base.path(), |name, _| random_weight(name, &mut random));
    let reply = json!({"role": "assistant", "reasoning_content": "hm", "content": "é!"});
    write_json(workspace.path("thoughts.json"), &json!([{"messages": [{"role": "user", "content": "?"}, reply]}]));
    let fine_tune = FineTune::new(base.path(), workspace.path("thoughts.json"), workspace.path("thinker"));
    run(&fine_tune.learning_rate(1e-2).max_steps(60)).unwrap();
    workspace.path("thinker")
}

#[test]
fn thoughts_come_apart_from_the_answer_in_a_folder_and_in_gguf() {
    let workspace = Workspace::new();
    let (folder, gguf) = (thinking_model(&workspace), workspace.path("thinker.gguf"));
    export(&ModelFolder::open(&folder).unwrap(), None, &gguf, FileType::F32).unwrap();
    for path in [folder, gguf] {
        let mut model = LanguageModel::open(&Device::cpu(), path).unwrap();
        let (question, options) = ([ChatMessage::user("?")], greedy().max_tokens(30));
        let pieces = model.chat(&question, &options).unwrap().collect::<Result<Vec<_>>>().unwrap();
        let (thought, text) = (|text: &str| Piece::Reasoning(text.into()), |text: &str| Piece::Text(text.into()));
        // The accented letter is two tokens.
        assert_eq!(pieces, [thought("h"), thought("m"), text("é"), text("!")]);
        assert_eq!(model.chat(&question, &options).unwrap().text().unwrap(), "é!");
    }
}

#[test]
fn a_system_turn_reaches_a_template_that_rejects_that_role() {
    let workspace = Workspace::new();
    let template =
        "{% for turn in messages %}{{ raise_exception('No.') if turn.role == 'system' else turn.content }}{% endfor %}";
    write_json(
        workspace.path("model/tokenizer_config.json"),
        &json!({"eos_token": "<end>", "chat_template": template}),
    );
    let mut model = workspace.open("model");
    let mut reply = |messages: &[ChatMessage]| model.chat(messages, &greedy()).unwrap().text().unwrap();
    let instructed = reply(&[ChatMessage::system("Be brief."), ChatMessage::user("sky")]);
    assert_eq!(instructed, reply(&[ChatMessage::user("Be brief.\n\nsky")]));
    assert_ne!(instructed, reply(&[ChatMessage::user("sky")]));
}

#[test]
fn bad_requests_are_refused_and_the_model_goes_on() {
    let workspace = Workspace::new();
    assert_refused(LanguageModel::open(&Device::cpu(), workspace.path("absent")), &["absent", "no such folder"]);
    let with_adapter = ModelOptions::new().adapter(workspace.path("model"));
    assert_refused(with_adapter.open(&Device::cpu(), workspace.path("model")), &["adapter_config.json"]);

    let mut model = workspace.open("model");
    let before = answers(&mut model);
    assert_refused(model.chat(&[], &greedy()), &["no message"]);
    assert_refused(model.complete("", &greedy()), &["the prompt is empty"]);
    assert_refused(model.complete("a", &greedy().temperature(f32::NAN)), &["temperature", "finite"]);
    assert_refused(model.complete("a", &greedy().repeat_penalty(0.0)), &["repeat_penalty", "positive"]);
    assert_refused(model.complete("a", &greedy().top_p(95.0)), &["top_p", "from 0 to 1"]);
    assert_refused(model.complete("a", &greedy().min_p(-0.1)), &["min_p", "from 0 to 1"]);
    assert_refused(model.complete(&"a".repeat(256), &greedy()), &["256 tokens", "ctx_size"]);
    assert_eq!(answers(&mut model), before);

    write_json(workspace.path("model/tokenizer_config.json"), &json!({"eos_token": "<end>"}));
    assert_refused(workspace.open("model").chat(&[ChatMessage::user("a")], &greedy()), &["no chat template"]);
}

#[test]
fn a_reply_that_fails_gives_one_error_and_ends() {
    let workspace = Workspace::new();
    write_weights(&workspace.path("model"), |_, _| f32::NAN);
    let mut model = workspace.open("model");
    let mut reply = model.complete("abc", &greedy()).unwrap();
    assert!(matches!(reply.next(), Some(Err(Error::Diverged(_)))));
    assert!(reply.next().is_none() && reply.finish_reason().is_none());
}

#[test]
fn bad_runs_are_refused_before_anything_is_written() {
    let workspace = Workspace::new();
    let usual = || workspace.fine_tune("out");
    for (fine_tune, parts) in [
        (usual().lora_r(0), ["lora_r is 0", "leave it out"]),
        (usual().learning_rate(-1.0), ["learning_rate is -1", "not negative"]),
        (usual().num_train_epochs(f64::NAN), ["num_train_epochs is NaN", "above 0"]),
        (usual().max_steps(0), ["max_steps is 0", "at least 1"]),
        (usual().per_device_train_batch_size(0), ["per_device_train_batch_size", "at least 1"]),
        (usual().max_length(1), ["max_length is 1", "from 2"]),
        (usual().max_length(2), ["no token is labelled", "max_length"]),
        (FineTune::new(workspace.path("model"), workspace.path("absent"), workspace.path("out")), ["cannot", "absent"]),
    ] {
        assert_refused(run(&fine_tune), &parts);
        assert!(!workspace.path("out").exists());
    }
}

#[test]
fn the_callers_memory_limit_holds() {
    let (workspace, device) = (Workspace::new(), Device::cpu());
    device.set_memory_limit(1024);
    let opening = LanguageModel::open(&device, workspace.path("model")).unwrap_err();
    let training = workspace.fine_tune("out").run(&device, |_| ControlFlow::Continue(())).unwrap_err();
    assert!(opening.is_out_of_memory() && training.is_out_of_memory(), "{opening}; {training}");
    assert!(!opening.is_prompt_too_long());
}

#[test]
fn a_model_its_replies_and_its_errors_cross_threads() {
    let mut model = Workspace::new().open("model");
    let whole = model.complete("abc", &greedy()).unwrap().text().unwrap();
    let mut reply = model.complete("abc", &greedy()).unwrap();
    assert_eq!(reply.next().unwrap().unwrap(), Piece::Text(whole[..1].into()));
    let rest = thread::scope(|scope| scope.spawn(move || reply.text()).join());
    assert_eq!(rest.unwrap().unwrap(), whole[1..]);

    let refused = thread::spawn(move || model.chat(&[], &greedy()).unwrap_err());
    let error: Box<dyn std::error::Error + Send + Sync> = refused.join().unwrap().into();
    assert!(error.to_string().contains("no message"));
}
