//! A checkpoint's `optimizer.bin`: the little-endian bytes of the state's tensors, one after another. It is the same
//! however the state is divided among ranks.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use lanefuse::internal::collectives::Collective;
use lanefuse::{DType, Device, Tensor};

use super::ranks::Ranks;
use crate::formats::atomic;
use crate::{Error, Result, Setting};

const FILE: &str = "optimizer.bin";
/// The state passes through the host in pieces of this many elements.
const PIECE: usize = 1 << 24;

/// Consecutive elements of one of the state's tensors.
pub struct Segment {
    pub dtype: DType,
    pub len: usize,
    /// The rank whose values are saved.
    pub owner: usize,
    /// The elements, if this rank has them.
    pub tensor: Option<Tensor>,
}

impl From<Tensor> for Segment {
    /// For a tensor that every rank has.
    fn from(tensor: Tensor) -> Self {
        Self { dtype: tensor.dtype(), len: tensor.len(), owner: 0, tensor: Some(tensor) }
    }
}

impl Segment {
    fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }
}

/// The state's tensors, by name.
pub struct OptimizerState(pub Vec<(String, Vec<Segment>)>);

impl OptimizerState {
    /// The name and bytes of each tensor.
    pub fn index(&self) -> Vec<(String, usize)> {
        self.0.iter().map(|(name, segments)| (name.clone(), segments.iter().map(Segment::bytes).sum())).collect()
    }

    /// For rank 0, while the others [`send`](Self::send).
    pub fn write(&self, folder: &Path, ranks: &Ranks, device: &Device) -> Result<()> {
        let mut bytes = Vec::new();
        atomic::write_file(&folder.join(FILE), |file| {
            self.gather(ranks, device, |piece| {
                bytes.resize(piece.len() * piece.dtype().size(), 0);
                piece.read_bytes(&mut bytes)?;
                file.write(&bytes)
            })
        })
    }

    /// Gives rank 0 the segments that it lacks.
    pub fn send(&self, ranks: &Ranks, device: &Device) -> Result<()> {
        self.gather(ranks, device, |_| Ok(()))
    }

    /// Each rank reads the segments that it has. `index` is the checkpoint's.
    pub fn read(&self, folder: &Path, index: &[(String, usize)]) -> Result<()> {
        let path = folder.join(FILE);
        let failed = Error::io("read", &path);
        let (mut file, mut bytes) = (File::open(&path).map_err(&failed)?, Vec::new());
        if index != self.index() {
            let problem = format!("is the state of another model's optimiser; check {}", Setting("model"));
            return Err(Error::file(&path, problem));
        }
        for piece in self.pieces() {
            let piece = piece?;
            bytes.resize(piece.bytes(), 0);
            file.read_exact(&mut bytes).map_err(&failed)?;
            piece.tensor.iter().try_for_each(|tensor| tensor.write_bytes(&bytes))?;
        }
        Ok(())
    }

    /// On rank 0, `take` gets every piece in order.
    fn gather(&self, ranks: &Ranks, device: &Device, mut take: impl FnMut(&Tensor) -> Result<()>) -> Result<()> {
        let _watch = ranks.watch();
        for piece in self.pieces() {
            let Segment { dtype, len, owner, tensor } = piece?;
            let tensor = tensor.map_or_else(|| Tensor::empty(device, dtype, &[len]), Ok)?;
            if owner != 0 {
                ranks.start([(Collective::Broadcast(owner), tensor.clone())])?;
                ranks.wait()?;
            }
            take(&tensor)?;
        }
        Ok(())
    }

    fn pieces(&self) -> impl Iterator<Item = Result<Segment>> {
        self.0.iter().flat_map(|(_, segments)| segments).flat_map(|whole| {
            (0..whole.len).step_by(PIECE).map(move |first| {
                let len = PIECE.min(whole.len - first);
                let tensor = whole.tensor.as_ref().map(|tensor| tensor.narrow(0, first, len)).transpose()?;
                Ok(Segment { dtype: whole.dtype, len, owner: whole.owner, tensor })
            })
        })
    }
}
