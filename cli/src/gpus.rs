//! The flags that split a model's layers over several GPUs.

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use lanefuse::{Device, KernelPath};
use lanefuse_engine::devices::{Devices, discrete_cards};
use lanefuse_engine::model::Portion;

use crate::global::Global;

const ONLY_LAYERS: &str = "a model is split by whole layers";

#[derive(Args, Clone)]
pub struct GpuFlags {
    /// How a model is split over several GPUs
    #[arg(long, value_enum, value_name = "MODE")]
    split_mode: Option<SplitMode>,
    /// Each GPU's share of the layers, such as 3,1 [default: by their free memory]
    #[arg(long, value_name = "N,N", value_parser = Shares::parse)]
    tensor_split: Option<Shares>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum SplitMode {
    /// Use one GPU only
    None,
    /// Give each GPU some of the layers
    Layer,
    #[value(hide = true)]
    Row,
    #[value(hide = true)]
    Tensor,
}

#[derive(Clone, Debug, PartialEq)]
struct Shares(Vec<f64>);

impl Shares {
    /// As in llama.cpp, a slash separates them too.
    fn parse(text: &str) -> Result<Self, &'static str> {
        let share = |word: &str| word.trim().parse::<f64>().ok().filter(|share| (0.0..=1e15).contains(share));
        let shares = text.split([',', '/']).map(share).collect::<Option<_>>();
        shares.map(Self).ok_or("give a number from 0 to 1e15 for each GPU, such as 3,1")
    }
}

impl GpuFlags {
    /// Whether the flags ask for a split in so many words.
    pub fn splits_layers(&self) -> bool {
        self.split_mode.map_or(self.tensor_split.is_some(), |mode| mode != SplitMode::None)
    }

    /// How many processes train on these devices. In training, a list alone means one for each device, and no split.
    pub fn ranks(&self, global: &Global) -> usize {
        if self.split_mode.is_some() || self.tensor_split.is_some() { 1 } else { global.device_names().len() }
    }

    /// Opens the devices that the model may use.
    pub fn open(&self, global: &Global) -> Result<Devices> {
        let names = global.device_names();
        // As in llama.cpp, shares that are all zero leave the choice open.
        let shares =
            self.tensor_split.as_ref().map(|shares| &shares.0[..]).filter(|all| all.iter().any(|&of| of > 0.0));
        match self.split_mode {
            Some(SplitMode::Row) => bail!("--split-mode row is not supported: {ONLY_LAYERS}"),
            Some(SplitMode::Tensor) => bail!("--split-mode tensor is not supported: {ONLY_LAYERS}"),
            Some(SplitMode::None) => {
                if names.len() > 1 || shares.is_some() {
                    tracing::info!("with --split-mode none, the model stays on the first device");
                }
                return Ok(Devices::one(&global.open(names[0])?));
            }
            Some(SplitMode::Layer) | None => {}
        }
        if let [name] = names[..] {
            return of_one_name(global, name, shares);
        }
        let (given, listed) = (shares.map_or(0, used), names.len());
        ensure!(given <= listed, "--tensor-split has {given} shares, but --device lists {listed} devices");
        let gpus = names.iter().map(|name| global.open(name)).collect::<Result<Vec<_>>>()?;
        ensure!(
            gpus.iter().all(|gpu| gpu.target().is_some()),
            "a model is split over GPUs only; --n-gpu-layers leaves its first layers to the CPU"
        );
        Ok(match shares {
            Some(shares) => in_shares(gpus, shares),
            None => Devices::by_memory(&gpus),
        })
    }
}

/// A name without a number, such as `auto`, stands for all discrete cards.
fn of_one_name(global: &Global, name: &str, shares: Option<&[f64]>) -> Result<Devices> {
    let (device, path, is_open) = (global.open(name)?, global.path.into(), !name.contains(':'));
    let Some(shares) = shares else {
        let main = device.clone();
        let others = move || cards_like(&main, path).into_iter().filter(|card| *card != main).collect();
        return Ok(if is_open { Devices::as_needed(&device, others) } else { Devices::one(&device) });
    };
    let cards = if is_open { cards_like(&device, path) } else { Vec::new() };
    let cards = if cards.is_empty() { vec![device] } else { cards };
    ensure!(
        shares.iter().skip(cards.len()).all(|&share| share == 0.0),
        "--tensor-split has {} shares, but --device {name} stands for {} only; list the GPUs, as in --device hip:0,hip:1",
        shares.len(),
        Vec::from_iter(cards.iter().map(Device::name)).join(" and ")
    );
    Ok(in_shares(cards, shares))
}

fn cards_like(device: &Device, path: KernelPath) -> Vec<Device> {
    discrete_cards(device).into_iter().inspect(|card| card.set_path(path)).collect()
}

/// As in llama.cpp, a missing share is 0. The last GPU with more than that has the embedding and the head.
fn in_shares(gpus: Vec<Device>, shares: &[f64]) -> Devices {
    let portions = gpus.into_iter().zip(&shares[..used(shares)]).map(|(device, &share)| Portion { device, share });
    Devices::given(portions.collect())
}

/// How many shares there are, without the zeros at the end.
fn used(shares: &[f64]) -> usize {
    shares.iter().rposition(|&share| share > 0.0).map_or(0, |last| last + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_written_as_in_llama_cpp() {
        for text in ["3,0.5", "3/0.5", "3, .5"] {
            assert_eq!(Shares::parse(text), Ok(Shares(vec![3.0, 0.5])));
        }
        assert!(["", "1,", "1,-1", "nan,1", "inf,1", "a"].iter().all(|text| Shares::parse(text).is_err()));
    }
}
