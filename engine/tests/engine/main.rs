//! The engine's integration tests, in one binary because linking is slow.

mod adapters;
mod atomic;
mod call_formats;
mod checkpoint_format;
mod config;
mod export;
mod families;
mod fixtures;
mod fuzz;
mod gemma3;
mod generation;
mod gguf;
mod harmony;
mod labels;
mod layouts;
mod mistral;
mod ngrams;
mod objectives;
mod promised_api;
#[allow(dead_code, reason = "the command's tests use the rest")]
mod random_requests;
mod readouts;
mod real_templates;
mod replies;
mod rope;
mod scheduler;
mod spare_cards;
mod states;
mod templates;
mod text;
mod tiny_model;
mod tokenizer_quirks;
mod tool_schemas;
mod training;
mod training_memory;
mod weights;
