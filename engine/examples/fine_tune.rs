//! Trains a LoRA adapter for up to an hour. Run it again to go on.
//!
//! `cargo run --release --example fine_tune -- MODEL examples/data/lanefuse.jsonl OUTPUT_DIR`

use std::error::Error;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use lanefuse::Device;
use lanefuse_engine::{FineTune, TrainingEnd};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, data, output_dir] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give a model, a file of rows and a folder for the result".into());
    };
    let fine_tune = FineTune::new(model, data, output_dir).lora_r(16).learning_rate(2e-4).resume_from_checkpoint(true);

    let deadline = Instant::now() + Duration::from_secs(3600);
    let end = fine_tune.run(&Device::open("auto")?, |step| {
        println!("step {} of {}: loss {:.4}", step.step, step.total_steps, step.loss);
        if Instant::now() < deadline { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    match end {
        TrainingEnd::Stopped { checkpoint, .. } => println!("the time is up; saved {}", checkpoint.display()),
        _ => println!("the adapter is in {output_dir}"),
    }
    Ok(())
}
