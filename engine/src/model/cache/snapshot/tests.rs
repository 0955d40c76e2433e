use lanefuse::DType;
use lanefuse::internal::Random;

use super::*;

const SLOTS: usize = 3;
/// The last part of a ring is short.
const RING_PAGES: usize = 4 * PART_PAGES + 1;
const RING_TOKENS: usize = RING_PAGES * PAGE_TOKENS;
const TOKEN_BYTES: usize = 48;

/// Rings and recurrent states of bytes, for which a pass writes noise.
struct States {
    rings: Vec<Tensor>,
    recurrent: Vec<Tensor>,
    snapshotter: Snapshotter,
    random: Random,
}

impl States {
    /// The first layer of each kind is on the host, as in a model that is split.
    fn new(device: &Device, pinned_bytes: usize, recurrent_layers: usize) -> Self {
        let host = Device::cpu();
        let layers = |count: usize, shape: &[usize]| {
            let devices = [&host, device, device].into_iter().take(count);
            Vec::from_iter(devices.map(|device| Tensor::zeros(device, DType::U8, shape).unwrap()))
        };
        let rings = layers(3, &[SLOTS, RING_PAGES, PAGE_TOKENS * TOKEN_BYTES]);
        let recurrent = layers(recurrent_layers, &[SLOTS, 5000]);
        let snapshotter = Snapshotter::new(StateParts::new(&rings, &recurrent).unwrap(), device, pinned_bytes);
        Self { rings, recurrent, snapshotter, random: Random::new(1) }
    }

    fn pass(&mut self, slot: usize, positions: Range<usize>) {
        self.snapshotter.before_pass([(slot, positions.clone())]).unwrap();
        let rings = self.rings.iter().map(|ring| ring.select(0, slot)?.reshape(&[RING_TOKENS, TOKEN_BYTES]));
        let tokens = rings
            .map(Result::unwrap)
            .flat_map(|ring| positions.clone().map(move |position| ring.select(0, position % RING_TOKENS).unwrap()));
        for tensor in tokens.chain(self.recurrent.iter().map(|state| state.select(0, slot).unwrap())) {
            tensor.write_bytes(&Vec::from_iter((0..tensor.len()).map(|_| self.random.bits() as u8))).unwrap();
        }
    }

    fn read(&self, slot: usize) -> Vec<Vec<u8>> {
        let read = |tensor: &Tensor| tensor.select(0, slot).unwrap().to_vec().unwrap();
        self.rings.iter().chain(&self.recurrent).map(read).collect()
    }
}

/// The CPU, and a GPU with no pinned memory, with less than a snapshot, and with plenty.
fn each_way(recurrent_layers: usize) -> Vec<States> {
    let gpu = Device::open("sim:gfx1151").unwrap();
    let ways = [(Device::cpu(), 0), (gpu.clone(), 0), (gpu.clone(), 1), (gpu, 1 << 20)];
    ways.map(|(device, pinned_bytes)| States::new(&device, pinned_bytes, recurrent_layers)).into()
}

#[test]
fn snapshots_keep_their_bytes_through_any_passes_and_restores() {
    for mut states in each_way(0).into_iter().chain(each_way(3)) {
        let (mut random, mut snapshots) = (Random::new(2), Vec::new());
        for _ in 0..300 {
            let slot = random.range(0..SLOTS);
            match random.range(0..8) {
                0 | 1 => snapshots.push((states.snapshotter.take(slot, RING_TOKENS), states.read(slot))),
                2 | 3 if !snapshots.is_empty() => {
                    // The latest are the likeliest to be unfinished.
                    let (saved, expected) =
                        &snapshots[random.range(snapshots.len().saturating_sub(4)..snapshots.len())];
                    states.snapshotter.restore(saved, slot).unwrap();
                    assert!(states.read(slot) == *expected);
                }
                4 if !snapshots.is_empty() => drop(snapshots.remove(random.range(0..snapshots.len()))),
                _ => {
                    let start = random.range(0..3 * RING_TOKENS);
                    states.pass(slot, start..start + random.pick(&[1, 1, 2, 40, 200]));
                }
            }
        }
        assert!(!snapshots.is_empty());
        for (saved, expected) in snapshots {
            states.snapshotter.restore(&saved, 0).unwrap();
            assert!(states.read(0) == expected);
        }
    }
}

#[test]
fn a_step_downloads_the_part_that_it_writes_and_one_more() {
    // The host's layer and the others make parts of their own.
    let (mut states, parts) = (States::new(&Device::cpu(), 0, 0), 2 * RING_PAGES.div_ceil(PART_PAGES));
    let saved = states.snapshotter.take(1, RING_TOKENS);
    let mut left = vec![saved.undownloaded().count()];
    for position in RING_TOKENS..RING_TOKENS + parts - 2 {
        states.pass(1, position..position + 1);
        left.push(saved.undownloaded().count());
    }
    assert_eq!(left, Vec::from_iter([parts].into_iter().chain((0..=parts - 3).rev())));
}

#[test]
fn an_idle_slots_snapshot_finishes_beside_other_slots_passes() {
    let mut states = States::new(&Device::cpu(), 0, 3);
    let saved = states.snapshotter.take(0, RING_TOKENS);
    (0..saved.parts.len()).for_each(|position| states.pass(1, position..position + 1));
    assert_eq!(saved.undownloaded().count(), 0);
}

#[test]
fn a_short_sequence_saves_only_the_parts_that_it_has_reached() {
    for mut states in each_way(0) {
        let saved = states.snapshotter.take(0, PART_PAGES * PAGE_TOKENS + 1);
        states.snapshotter.finish().unwrap();
        let downloaded = saved.parts.iter().map(|(_, download)| download.get().unwrap().wait().unwrap().len());
        assert_eq!([saved.bytes(), downloaded.sum()], [3 * 2 * PART_PAGES * PAGE_TOKENS * TOKEN_BYTES; 2]);
    }
}
