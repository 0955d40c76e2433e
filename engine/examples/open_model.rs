//! Opens a model, with an adapter if one is given, and says what it takes.
//!
//! `cargo run --release --example open_model -- MODEL [ADAPTER]`

use std::error::Error;

use lanefuse::Device;
use lanefuse_engine::ModelOptions;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().ok_or("give a folder, a GGUF file or a hub id, and perhaps an adapter's folder")?;
    let mut options = ModelOptions::new().ctx_size(4096);
    if let Some(adapter) = arguments.next() {
        options = options.adapter(adapter);
    }

    let device = Device::open("auto")?;
    let model = options.open(&device, &name)?;
    let mebibytes = device.memory_use().in_use.div_ceil(1 << 20);
    println!("{name} and a cache of {} tokens take {mebibytes} MiB on {device}", model.ctx_size());
    Ok(())
}
