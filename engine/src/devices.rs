//! The devices that a model may be split over, and the division of its layers that fits their memory.

use std::cmp::Reverse;
use std::fmt;
use std::sync::OnceLock;

use lanefuse::Device;
use lanefuse::internal::{set_aside, shares_host_memory, total_memory};

use crate::memory::Supply;
use crate::model::Portion;
use crate::{Change, Result, Shortage};

/// The devices that a model may use. Its first layers go to the first, and the last has the embedding and the head.
pub struct Devices {
    portions: Vec<Portion>,
    has_given_shares: bool,
    find_spares: Box<dyn Fn() -> Vec<Device> + Send + Sync>,
    /// Opening a card takes some of its memory, so these are only opened once the model needs them.
    spares: OnceLock<Vec<Device>>,
    assumed_bytes: Option<usize>,
}

impl Devices {
    /// This device alone.
    pub fn one(device: &Device) -> Self {
        Self::given(vec![Portion::whole(device)])
    }

    /// These portions, of which there must be one at least.
    pub fn given(portions: Vec<Portion>) -> Self {
        let spares = OnceLock::new();
        Self { portions, has_given_shares: true, find_spares: Box::new(Vec::new), spares, assumed_bytes: None }
    }

    /// All of `devices`, each with as many layers as suits its memory.
    pub fn by_memory(devices: &[Device]) -> Self {
        Self { has_given_shares: false, ..Self::given(devices.iter().map(Portion::whole).collect()) }
    }

    /// `device` alone if the model fits there, and otherwise with as few of its spares as it takes.
    pub fn as_needed(device: &Device, find_spares: impl Fn() -> Vec<Device> + Send + Sync + 'static) -> Self {
        Self { find_spares: Box::new(find_spares), ..Self::by_memory(std::slice::from_ref(device)) }
    }

    /// Plans as if each device had `bytes` free, whatever it has.
    pub fn assuming(self, bytes: Option<usize>) -> Self {
        Self { assumed_bytes: bytes, ..self }
    }

    /// The one that has the embedding and the head.
    pub fn main(&self) -> &Device {
        &self.portions.last().expect("there is one at least").device
    }

    /// Those that are used whatever the model's size.
    pub fn chosen(&self) -> impl ExactSizeIterator<Item = &Device> {
        self.portions.iter().map(|portion| &portion.device)
    }

    /// The sum of the most that each has held.
    pub fn peak_bytes(&self) -> usize {
        self.chosen().chain(self.spares.get().into_iter().flatten()).map(|device| device.memory_use().peak).sum()
    }

    /// What the chosen ones have free, with at most `cap` on each.
    pub fn room(&self, cap: Option<usize>) -> Result<Room> {
        self.room_with(&[], cap)
    }

    /// The room of the fewest devices that hold the model, or else of all, and its plan there. `measure` gives the plan for a
    /// room, and whether that is room enough. The largest spares are taken first.
    pub(crate) fn least_room<P>(
        &self,
        cap: Option<usize>,
        measure: impl Fn(&Room) -> Result<(P, bool)>,
    ) -> Result<(Room, P)> {
        let mut spares: &[Device] = &[];
        loop {
            let room = self.room_with(spares, cap)?;
            let (plan, is_enough) = measure(&room)?;
            if is_enough || spares.len() == self.spares().len() {
                return Ok((room, plan));
            }
            spares = &self.spares()[..=spares.len()];
        }
    }

    fn spares(&self) -> &[Device] {
        self.spares.get_or_init(|| {
            let mut spares = (self.find_spares)();
            spares.sort_by_key(|spare| Reverse(total_memory(spare)));
            spares
        })
    }

    fn room_with(&self, spares: &[Device], cap: Option<usize>) -> Result<Room> {
        let portions = Vec::from_iter(spares.iter().map(Portion::whole).chain(self.portions.iter().cloned()));
        let supply = |Portion { device, .. }: &Portion| {
            let free = Supply::of(device, None)?;
            let bytes = self.assumed_bytes.unwrap_or(free.device).min(cap.unwrap_or(usize::MAX));
            Ok(Supply { device: part_of(bytes, device, &portions), ..free })
        };
        let supplies = portions.iter().map(supply).collect::<Result<_>>()?;
        let room = Room { portions, supplies, cap, has_given_shares: true };
        Ok(if self.has_given_shares { room } else { room.by_memory() })
    }
}

/// What one portion gets of its card's `bytes`. A card that is listed twice has them only once.
fn part_of(bytes: usize, card: &Device, portions: &[Portion]) -> usize {
    bytes / portions.iter().filter(|portion| portion.device.name() == card.name()).count()
}

/// The discrete cards of the same maker as `device` that have kernels, in the order of their numbers.
pub fn discrete_cards(device: &Device) -> Vec<Device> {
    const MOST_CARDS: usize = 16;
    let Some((kind @ ("hip" | "cuda"), _)) = device.name().split_once(':') else { return Vec::new() };
    let open = |name: String| if name == device.name() { Some(device.clone()) } else { Device::open(&name).ok() };
    let gpus = (0..MOST_CARDS).filter_map(|number| open(format!("{kind}:{number}")));
    gpus.filter(|gpu| !shares_host_memory(gpu)).collect()
}

/// Some devices, and the memory that a run may take on each.
#[derive(Clone, Debug)]
pub struct Room {
    /// The devices. Unless their shares were given, those are a first guess.
    pub portions: Vec<Portion>,
    /// The memory of each.
    pub supplies: Vec<Supply>,
    /// The user's cap on each card.
    pub cap: Option<usize>,
    has_given_shares: bool,
}

impl Room {
    /// The device that has the embedding and the head.
    pub fn main(&self) -> &Device {
        &self.portions.last().expect("there is one at least").device
    }

    /// The same devices, with shares that follow their memory.
    pub(crate) fn by_memory(&self) -> Self {
        let mut room = Self { has_given_shares: false, ..self.clone() };
        for (portion, supply) in room.portions.iter_mut().zip(&self.supplies) {
            portion.share = supply.device.max(1) as f64;
        }
        room
    }

    /// The same devices, with the shares of `portions` for good.
    pub(crate) fn with_shares(&self, portions: &[Portion]) -> Self {
        Self { portions: portions.into(), has_given_shares: true, ..self.clone() }
    }

    /// Whether each device has the bytes that it `needs`.
    pub fn holds(&self, needs: &[usize]) -> bool {
        self.excesses(needs).all(|excess| excess <= 0)
    }

    /// What is left for the host once the devices have what each `needs`.
    pub fn host_beside(&self, needs: &[usize]) -> usize {
        self.supplies.iter().zip(needs).map(|(supply, &bytes)| supply.host_beside(bytes)).min().unwrap_or(0)
    }

    /// The index of the device that lacks most, or has least to spare.
    pub(crate) fn fullest(&self, needs: &[usize]) -> usize {
        self.excesses(needs).enumerate().max_by_key(|&(_, excess)| excess).map_or(0, |(index, _)| index)
    }

    /// What the fullest device lacks, without any remedy.
    pub(crate) fn shortage(&self, needs: &[usize]) -> Shortage {
        let index = self.fullest(needs);
        let (available, device) = (self.supplies[index].device, &self.portions[index].device);
        let place = (self.cap_on(device) != Some(available)).then(|| device.name().into());
        Shortage { needed: needs[index], available, place, remedies: Vec::new() }
    }

    /// Plans a model of so many `layers`. `measure` gives the plan of some portions, and the bytes that each then needs.
    ///
    /// Layers differ in size, and the last device has the embedding and the head too. So unless the shares were given,
    /// layers move from the fullest device to the emptiest, in ever smaller numbers, until all fits or no move helps.
    pub(crate) fn balance<P>(
        &self,
        layers: usize,
        measure: impl Fn(&[Portion]) -> Result<(P, Vec<usize>)>,
    ) -> Result<P> {
        let (mut plan, mut needs) = measure(&self.portions)?;
        if self.has_given_shares || self.excesses(&needs).sum::<i128>() > 0 {
            return Ok(plan);
        }
        let lack = |needs: &[usize]| self.excesses(needs).map(|excess| excess.max(0)).sum::<i128>();
        let share_of_layer = self.portions.iter().map(|portion| portion.share).sum::<f64>() / layers.max(1) as f64;
        let (mut portions, mut step) = (self.portions.clone(), layers.div_ceil(4));
        while step > 0 && lack(&needs) > 0 {
            let emptiest = self.excesses(&needs).enumerate().min_by_key(|&(_, excess)| excess);
            let (from, to) = (self.fullest(&needs), emptiest.map_or(0, |(index, _)| index));
            let (mut tried, moved) = (portions.clone(), portions[from].share.min(step as f64 * share_of_layer));
            tried[from].share -= moved;
            tried[to].share += moved;
            match measure(&tried)? {
                (better, fewer) if lack(&fewer) < lack(&needs) => (plan, needs, portions) = (better, fewer, tried),
                _ => step /= 2,
            }
        }
        Ok(plan)
    }

    /// Takes the bytes that each device `needs`. This must come before the model is made.
    pub(crate) fn reserve(&self, needs: &[usize]) -> Result<()> {
        for (Portion { device, .. }, &bytes) in self.portions.iter().zip(needs).filter(|&(_, &bytes)| bytes > 0) {
            if let Some(cap) = self.cap_on(device) {
                device.set_memory_limit(cap);
            }
            set_aside(device, bytes)?;
        }
        Ok(())
    }

    fn cap_on(&self, device: &Device) -> Option<usize> {
        self.cap.map(|cap| part_of(cap, device, &self.portions))
    }

    /// By how many bytes each device's need passes its supply.
    fn excesses(&self, needs: &[usize]) -> impl Iterator<Item = i128> {
        needs.iter().zip(&self.supplies).map(|(&bytes, supply)| bytes as i128 - supply.device as i128)
    }
}

/// A number of layers, which displays with its noun.
pub struct Layers(pub usize);

impl fmt::Display for Layers {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.0, if self.0 == 1 { "layer" } else { "layers" })
    }
}

/// The setting that gives each device so many `layers`. No setting leaves the last with only the embedding and the head.
pub(crate) fn split_change(layers: impl Iterator<Item = usize>) -> Option<Change> {
    let shares = Vec::from_iter(layers.map(|count| count.to_string()));
    (shares.last()? != "0").then(|| Change::set("tensor_split", shares.join(",")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The layers on cards with this much memory, if they fit. Each of 40 layers takes 10 bytes, and the head 100.
    fn layers_on(memories: &[usize]) -> Option<Vec<usize>> {
        let supplies = memories.iter().map(|&device| Supply { device, host: 0, is_shared: false }).collect();
        let portions = vec![Portion::whole(&Device::cpu()); memories.len()];
        let room = Room { portions, supplies, cap: None, has_given_shares: false }.by_memory();
        let measure = |portions: &[Portion]| {
            let sum = |count: usize| portions[..count].iter().map(|portion| portion.share).sum::<f64>();
            let cut = |count| (40.0 * sum(count) / sum(portions.len())).round() as usize;
            let layers = Vec::from_iter((0..portions.len()).map(|index| cut(index + 1) - cut(index)));
            let mut needs = Vec::from_iter(layers.iter().map(|count| 10 * count));
            needs[portions.len() - 1] += 100;
            Ok((room.holds(&needs).then_some(layers), needs))
        };
        room.balance(40, measure).unwrap()
    }

    #[test]
    fn cards_of_different_sizes_are_filled_to_the_last_layer() {
        assert_eq!(layers_on(&[3000, 1000]), Some(vec![30, 10]));
        for first in (0..=400).step_by(10) {
            assert_eq!(layers_on(&[first, 500 - first]), Some(vec![first / 10, 40 - first / 10]), "{first}");
            assert_eq!(layers_on(&[first, 499 - first]), None);
        }
        assert_eq!(layers_on(&[230, 120, 150]), Some(vec![23, 12, 5]));
    }
}
