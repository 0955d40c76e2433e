//! The engine's integration tests, in one binary because linking is slow.

mod adapters;
mod atomic;
mod config;
mod export;
mod fixtures;
mod labels;
mod layouts;
mod real_templates;
mod text;
mod weights;
