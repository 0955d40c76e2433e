//! Divides a model's layers among devices.

use std::ops::Range;

use lanefuse::Device;

use crate::architecture::ModelConfig;

/// A device, and how much of a model it takes.
#[derive(Clone, Debug)]
pub struct Portion {
    /// Where its layers run.
    pub device: Device,
    /// Its number of layers, in proportion to the other portions' shares.
    pub share: f64,
}

impl Portion {
    /// All layers, if it is the only portion.
    pub fn whole(device: &Device) -> Self {
        Self { device: device.clone(), share: 1.0 }
    }
}

/// The layers of each portion, from `first` on. A cut among layers that share keys and values moves to their nearer end.
pub fn divide(config: &ModelConfig, first: usize, portions: &[Portion]) -> Vec<Range<usize>> {
    let (layers, all) = (config.layers(), portions.iter().map(|portion| portion.share).sum::<f64>());
    let cut = |count: usize| {
        let before = portions[..count].iter().map(|portion| portion.share).sum::<f64>();
        let at = first + ((layers - first) as f64 * (before / all)).round() as usize;
        match config.first_kv_source().filter(|_| !config.can_split_at(at)) {
            Some(source) if at - source <= layers - at => source,
            Some(_) => layers,
            None => at,
        }
    };
    (0..portions.len()).map(|index| cut(index)..cut(index + 1)).collect()
}
