//! Copies of pages, bit for bit, on the device and in the host's memory.

use lanefuse::Tensor;
use lanefuse::internal::page_memory;

use super::{Cache, Store};
use crate::Result;

/// Some of a cache's pages, on the host: the bytes of each of its tensors in turn.
pub struct Saved(Vec<Vec<u8>>);

/// For each of a cache's tensors, contiguous pieces of it.
type Pieces = Vec<Vec<Tensor>>;

pub(super) fn size(tensor: &Tensor) -> usize {
    tensor.len() * tensor.dtype().size()
}

impl Saved {
    /// Its size.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(Vec::len).sum()
    }

    fn read(pieces: Pieces) -> Result<Self> {
        let read = |pieces: Vec<Tensor>| {
            let mut bytes = vec![0; pieces.iter().map(size).sum()];
            let mut rest = &mut bytes[..];
            for piece in &pieces {
                piece.read_bytes(rest.split_off_mut(..size(piece)).expect("there is room for all"))?;
            }
            Ok(bytes)
        };
        pieces.into_iter().map(read).collect::<Result<_>>().map(Self)
    }

    /// Writes as much as both sides have.
    fn write(&self, pieces: Pieces) -> Result<()> {
        for (bytes, pieces) in self.0.iter().zip(pieces) {
            let mut rest = &bytes[..];
            for piece in pieces {
                let own = rest.split_off(..size(&piece).min(rest.len())).expect("there are that many");
                piece.reshape(&[piece.len()])?.narrow(0, 0, own.len() / piece.dtype().size())?.write_bytes(own)?;
            }
        }
        Ok(())
    }
}

impl Cache {
    /// Copies one page to another.
    pub fn copy(&self, from: u32, to: u32) -> Result<()> {
        let [from, to] = [self.of_pages(&[from])?, self.of_pages(&[to])?].map(|pieces| pieces.into_iter().flatten());
        Ok(to.zip(from).try_for_each(|(to, from)| to.copy_from(&from))?)
    }

    /// The contents of a sequence's pages.
    pub fn save_pages(&self, pages: &[u32]) -> Result<Saved> {
        Saved::read(self.of_pages(pages)?)
    }

    /// Fills `pages` from the first that were saved.
    pub fn restore_pages(&self, saved: &Saved, pages: &[u32]) -> Result<()> {
        saved.write(self.of_pages(pages)?)
    }

    /// The size of a page.
    pub(crate) fn page_bytes(&self) -> Result<usize> {
        Ok(self.of_pages(&[0])?.iter().flatten().map(size).sum())
    }

    fn of_pages(&self, pages: &[u32]) -> Result<Pieces> {
        let mut all = Vec::new();
        for store in &self.layers {
            let Store::Paged(cache) = store else { continue };
            let mut of_layer = vec![Vec::new(); page_memory(cache, 0, 0)?.len()];
            // Neighbouring pages make one transfer.
            for neighbours in pages.chunk_by(|page, next| page + 1 == *next) {
                let pieces = page_memory(cache, neighbours[0] as usize, neighbours.len())?;
                of_layer.iter_mut().zip(pieces).for_each(|(of_tensor, piece)| of_tensor.push(piece));
            }
            all.extend(of_layer);
        }
        Ok(all)
    }
}
