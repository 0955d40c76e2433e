//! Opens a model for serving, scoring or training: it fits the model into memory, places it on the devices and loads it.
//! If the model cannot fit, the error is a [`Shortage`](crate::Shortage) with the changes that would make it fit.

mod cache_budget;
mod scoring;
mod serving;
mod serving_fit;
mod training;

pub use cache_budget::CacheBudget;
pub use scoring::Score;
pub(crate) use serving::Loaded;
pub use serving::{Models, ServingOptions};
pub use training::{Planner, load_training_data, start_training, start_training_over};
