//! `lanefuse export`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use lanefuse_engine::architecture::FileType;
use lanefuse_engine::export::{export, export_adapter, export_random};
use lanefuse_engine::files::{Adapter, ModelFolder};
use serde_json::json;

use crate::global::Global;

#[derive(Args)]
pub struct Export {
    /// A transformers folder, an adapter's folder or a hub id; with --adapter-only, also a GGUF file
    #[arg(long, short, alias = "hf-repo")]
    model: PathBuf,
    /// A peft adapter's folder, to merge into the model
    #[arg(long)]
    adapter: Option<PathBuf>,
    /// Write the adapter alone and unmerged, for llama-server's --lora
    #[arg(long, conflicts_with = "random_weights")]
    adapter_only: bool,
    /// The GGUF file to write
    #[arg(long, short)]
    output: PathBuf,
    /// How to store the matrices: f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m or iq4_nl; with --random-weights, also any
    /// tensor type that is read [default: bf16, or f32 with --adapter-only]
    #[arg(long = "type", value_name = "TYPE")]
    file_type: Option<FileType>,
    /// Draw the weights at random, for benchmarks; the model then needs only its config.json
    #[arg(long, conflicts_with = "adapter")]
    random_weights: bool,
    /// Replace the output file if it exists
    #[arg(long)]
    overwrite: bool,
}

impl Export {
    pub fn run(self, global: &Global) -> Result<()> {
        let output = self.output.display();
        if let Ok(existing) = fs::metadata(&self.output) {
            ensure!(existing.is_file(), "{output} is not a file; give --output a file's name, such as model.gguf");
            ensure!(self.overwrite, "{output} exists; choose another --output, or replace it with --overwrite");
        }
        let (model, adapter) = Adapter::resolve(&self.model, self.adapter.as_deref(), self.adapter_only)?;
        if self.adapter_only {
            let adapter =
                adapter.context("--adapter-only needs an adapter; give its folder as --adapter, or as --model")?;
            let file_type = self.file_type.unwrap_or(FileType::F32);
            export_adapter(&ModelFolder::open_header(model)?, &adapter, &self.output, file_type)?;
        } else {
            let (model, file_type) = (ModelFolder::open(model)?, self.file_type.unwrap_or(FileType::Bf16));
            tracing::info!("device: {} (an export needs no GPU)", lanefuse::Device::cpu());
            if self.random_weights {
                export_random(&model, &self.output, file_type)?;
            } else {
                export(&model, adapter.as_deref(), &self.output, file_type)?;
            }
        }
        let bytes = fs::metadata(&self.output)?.len();
        let text = || format!("wrote {output} ({:.1} MiB)", bytes as f64 / f64::from(1 << 20));
        global.report(&json!({ "output": output.to_string(), "bytes": bytes }), text)
    }
}
