//! Writes the Rust that embeds the kernels and the dispatch tables.

use std::path::{self, PathBuf};

use crate::clang::{Module, Target};
use crate::pack::Packed;
use crate::{Result, stem};

/// An expression of the type `&[Build]`, for `src/catalog.rs`.
pub fn kernels(modules: &[Module], places: &[Packed]) -> String {
    let modules = Vec::from_iter(modules.iter().zip(places));
    list(modules.chunk_by(|(a, _), (b, _)| a.target == b.target).map(|modules| {
        let target = modules[0].0.target;
        let (name, simulated, modules) = (target.name(), target.is_simulated(), list(modules.iter().map(module)));
        format!("Build {{ target: {name:?}, simulated: {simulated}, modules: {modules} }}")
    }))
}

fn module((Module { target, name, kernels, .. }, Packed { pack, bytes }): &(&Module, &Packed)) -> String {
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
    format!("Module {{ name: {name:?}, pack: {pack}, bytes: {bytes:?}, kernels: {kernels} }}")
}

/// An expression of the type `&[&[u8]]`, for `src/catalog.rs`.
pub fn packs(files: &[PathBuf]) -> String {
    list(files.iter().map(|file| format!("include_bytes!({file:?})")))
}

/// An expression of the type `&[&str]`, for the test of `src/catalog.rs`: the file that clang wrote for each module.
pub fn compiled(modules: &[Module]) -> String {
    list(modules.iter().map(|module| format!("{:?}", module.image)))
}

/// An expression of the type `&[(name, text)]`, for `src/dispatch`.
pub fn tables(files: &[PathBuf]) -> Result<String> {
    let entry = |file: &PathBuf| Ok(format!("({:?}, include_str!({:?}))", stem(file), path::absolute(file)?));
    Ok(list(files.iter().map(entry).collect::<Result<Vec<_>>>()?.into_iter()))
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("&[\n{}]", items.map(|item| item + ",\n").collect::<String>())
}
