//! Datasets: from a file of rows to tokens, of which the assistant's are labelled. `docs/data.md` has the rules.

mod columns;
mod dataset;
mod example;
mod files;
mod json;
mod labels;
mod parquet;
mod passage;
mod preference;
mod renaming;
mod report;
mod row;
mod source;

pub use dataset::Dataset;
pub use example::Example;
pub use files::DataFiles;
pub use renaming::Renaming;
pub use report::Report;
