//! Datasets: from a file of rows to tokens, of which the assistant's are labelled. `docs/data.md` has the rules.

mod columns;
mod dataset;
mod example;
mod files;
mod format;
mod json;
mod labels;
mod parquet;
mod passage;
mod plain_text;
mod preference;
mod questions;
mod renaming;
mod report;
mod row;
mod search;
mod source;
mod splits;
mod table;

pub use dataset::Dataset;
pub use example::Example;
pub use files::DataFiles;
pub use questions::{Prompter, Question};
pub use renaming::Renaming;
pub use report::Report;
pub use splits::Purpose;
