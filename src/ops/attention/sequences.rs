//! Where packed sequences start and end.

use super::MAX_TOKENS;
use crate::checker::{Checker, ensure};
use crate::runtime::Host;
use crate::{DType, Device, Result, Tensor};

const CHECK: Checker = Checker("sequences");
const SIDES: [&str; 2] = ["queries", "keys"];

/// Sequences that lie one after another along the token axis, without padding. Make it once for all layers.
#[derive(Clone, Debug)]
pub struct Sequences {
    pub(super) bounds: Bounds,
    /// The most queries in a sequence, and the most keys.
    pub(super) longest: [usize; 2],
}

#[derive(Clone, Debug)]
pub(super) enum Bounds {
    /// Each sequence's first query and first key, and then the totals; and the same for the kernels.
    Checked { starts: Vec<[usize; 2]>, on_device: Tensor },
    /// The caller's offsets of the queries and of the keys, which each pass checks.
    Offsets([Tensor; 2]),
}

impl Sequences {
    /// Sequences with as many keys as queries.
    pub fn new(device: &Device, lengths: &[usize]) -> Result<Self> {
        Self::with_key_lengths(device, lengths, lengths)
    }

    /// Sequences whose queries and keys differ in number, as when a prompt goes on from a cache.
    pub fn with_key_lengths(device: &Device, query_lengths: &[usize], key_lengths: &[usize]) -> Result<Self> {
        let count = query_lengths.len();
        ensure!(CHECK, key_lengths.len() == count, "{count} lengths of queries, but {} of keys", key_lengths.len());
        let (mut starts, mut longest) = (vec![[0usize; 2]], [0; 2]);
        for (index, (&queries, &keys)) in query_lengths.iter().zip(key_lengths).enumerate() {
            let end = [starts[index][0].saturating_add(queries), starts[index][1].saturating_add(keys)];
            CHECK.at_most("the number of tokens", end[0].max(end[1]), MAX_TOKENS)?;
            starts.push(end);
            longest = [longest[0].max(queries), longest[1].max(keys)];
        }
        let words: Vec<_> = starts.as_flattened().iter().map(|&start| start as u32).collect();
        let on_device = Tensor::from_slice(device, &[count + 1, 2], &words)?;
        Ok(Self { bounds: Bounds::Checked { starts, on_device }, longest })
    }

    /// Sequences whose offsets are already on the device, like flash-attn's `cu_seqlens`. Nothing waits for them.
    ///
    /// Both tensors are contiguous u32, one longer than there are sequences: sequence `i` has the tokens from
    /// `offsets[i]` up to `offsets[i + 1]`. No sequence may have more than `max_queries` queries or `max_keys` keys.
    /// A token before the first offset, or from the last one on, is padding, and all its results are zeros.
    ///
    /// The offsets are read whenever attention runs. They are wrong if they fall, pass the end of the tokens, or are
    /// further apart than the maximum. The CPU then returns an error. A GPU finds out after the call has returned, and
    /// so fills every result with NaNs.
    ///
    /// ```
    /// # use lanefuse::{Attention, DType, Device, Sequences, Tensor};
    /// let device = Device::open("auto")?;
    /// let offsets = Tensor::from_slice(&device, &[3], &[0u32, 1, 3])?;
    /// let sequences = Sequences::from_offsets(&offsets, &offsets, 2, 2)?;
    ///
    /// let zeros = Tensor::zeros(&device, DType::F32, &[3, 1, 8])?;
    /// let values = Tensor::from_slice(&device, &[3, 1, 8], [[1f32; 8], [2.; 8], [4.; 8]].as_flattened())?;
    /// let out = Tensor::empty(&device, DType::F32, &[3, 1, 8])?;
    /// Attention::new(&zeros, &zeros, &values).sequences(&sequences).run(&out)?;
    /// assert_eq!(out.to_vec::<f32>()?, [[1.; 8], [3.; 8], [3.; 8]].as_flattened());
    /// # Ok::<(), lanefuse::Error>(())
    /// ```
    pub fn from_offsets(
        query_offsets: &Tensor,
        key_offsets: &Tensor,
        max_queries: usize,
        max_keys: usize,
    ) -> Result<Self> {
        let [count] = CHECK.rank("the queries' offsets", query_offsets)?;
        ensure!(CHECK, count > 0, "the offsets must hold one value more than there are sequences, but are empty");
        CHECK.at_most("the number of sequences", count - 1, MAX_TOKENS)?;
        for (name, offsets) in [("the queries' offsets", query_offsets), ("the keys' offsets", key_offsets)] {
            CHECK.is(name, offsets, DType::U32, &[count])?;
            CHECK.contiguous(name, offsets)?;
        }
        let bounds = Bounds::Offsets([query_offsets.clone(), key_offsets.clone()]);
        Ok(Self { bounds, longest: [max_queries, max_keys] })
    }

    /// What a pass reads: one tensor or two.
    pub(super) fn tensors(&self) -> &[Tensor] {
        match &self.bounds {
            Bounds::Checked { on_device, .. } => std::slice::from_ref(on_device),
            Bounds::Offsets(offsets) => offsets,
        }
    }

    pub(super) fn count(&self) -> usize {
        self.tensors()[0].shape()[0] - 1
    }

    /// What the host can check without waiting, for tensors with `totals` queries and keys.
    pub(super) fn check(&self, check: Checker, totals: [usize; 2]) -> Result<()> {
        if let Bounds::Checked { starts, .. } = &self.bounds {
            let held = starts[self.count()];
            ensure!(check, held == totals, "the sequences hold {held:?} queries and keys, not {totals:?}");
        }
        Ok(())
    }

    /// For the CPU: each sequence's first query and first key, and then where the last one ends.
    pub(super) fn starts(&self, host: &Host, totals: [usize; 2]) -> Result<Vec<[usize; 2]>> {
        let offsets = match &self.bounds {
            Bounds::Checked { starts, .. } => return Ok(starts.clone()),
            Bounds::Offsets(_) if self.count() == 0 => return Ok(vec![[0; 2]]),
            Bounds::Offsets(offsets) => offsets.each_ref().map(|tensor| host.elements::<u32>(tensor)),
        };
        for (side, name) in SIDES.into_iter().enumerate() {
            let (total, longest) = (totals[side], self.longest[side]);
            for (index, pair) in offsets[side].windows(2).enumerate() {
                let (start, end) = (pair[0] as usize, pair[1] as usize);
                let which = || format!("sequence {index} has the {name} from {start} to {end}");
                ensure!(CHECK, start <= end, "{}, but offsets must not fall", which());
                ensure!(CHECK, end <= total, "{}, but there are only {total}", which());
                ensure!(CHECK, end - start <= longest, "{}, but the given maximum is {longest}", which());
            }
        }
        Ok(offsets[0].iter().zip(&offsets[1]).map(|(&query, &key)| [query as usize, key as usize]).collect())
    }
}
