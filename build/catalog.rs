//! Writes the Rust that embeds the kernels and the dispatch tables.

use std::path::{self, PathBuf};

use crate::clang::{Module, Target};
use crate::{Result, stem};

/// An expression of the type `&[Build]`, for `src/catalog.rs`.
pub fn kernels(modules: &[Module]) -> String {
    list(modules.chunk_by(|a, b| a.target == b.target).map(|modules| {
        let target = modules[0].target;
        let (name, simulated, modules) = (target.name(), target.is_simulated(), list(modules.iter().map(module)));
        format!("Build {{ target: {name:?}, simulated: {simulated}, modules: {modules} }}")
    }))
}

fn module(module: &Module) -> String {
    let Module { target, name, image, kernels } = module;
    let image = match target {
        // The simulator's kernels are linked in, and its loader finds them by the target's name.
        Target::Simulated(gfx, _) => format!("b\"{gfx}\\0\""),
        Target::Nvidia => format!("concat!(include_str!({image:?}), \"\\0\").as_bytes()"),
        Target::Amd(..) => format!("&Aligned(*include_bytes!({image:?})).0"),
    };
    let kernels = list(kernels.iter().map(|(name, [threads, shared, params, rows, columns])| {
        let entry = match target {
            Target::Simulated(gfx, _) => format!("Some(linked!(lanefuse_sim_{gfx}_{name}))"),
            _ => "None".into(),
        };
        format!(
            "Kernel {{ name: {name:?}, threads: {threads}, shared_bytes: {shared}, params_bytes: {params}, \
             tile: [{rows}, {columns}], simulated: {entry} }}"
        )
    }));
    format!("Module {{ name: {name:?}, image: {image}, kernels: {kernels} }}")
}

/// An expression of the type `&[(name, text)]`, for `src/dispatch`.
pub fn tables(files: &[PathBuf]) -> Result<String> {
    let entry = |file: &PathBuf| Ok(format!("({:?}, include_str!({:?}))", stem(file), path::absolute(file)?));
    Ok(list(files.iter().map(entry).collect::<Result<Vec<_>>>()?.into_iter()))
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("&[\n{}]", items.map(|item| item + ",\n").collect::<String>())
}
