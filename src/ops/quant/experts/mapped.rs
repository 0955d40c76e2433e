//! Experts that stay in the host's memory, in a file's own layout.

use std::ops::Range;
use std::sync::Arc;

use super::{CHECK, ExpertInput, ExpertMatmul, Resident};
use crate::checker::{Checker, ensure};
use crate::ops::quant::{QuantMatrix, QuantType, blocks, check_shape, file_row_bytes};
use crate::ops::router::Assignment;
use crate::runtime::{Host, Op, Operands, Plan, UploadRing};
use crate::{Device, Result, Tensor};

/// Large enough for PCIe's full speed, and for a slot's experts to fill a GPU.
const SLOT_BYTES: usize = 16 << 20;
/// This many bytes of a layer's experts can arrive while the device is busy with the rest of the layer.
const RING_BYTES: usize = 192 << 20;

/// Whatever owns a tensor's blocks, such as a part of a memory map.
pub type Blocks = Box<dyn AsRef<[u8]> + Send + Sync>;

impl UploadRing {
    /// A ring that serves any number of [`MappedExperts`] of any type, each with up to `experts` experts of `weights`
    /// weights.
    pub fn for_experts(device: &Device, experts: usize, weights: usize) -> Result<Arc<Self>> {
        let largest =
            weights.div_ceil(QuantType::Q8_0.block_elements()).max(1).saturating_mul(QuantType::Q8_0.block_bytes());
        let slot_bytes = largest.saturating_mul(experts).min(SLOT_BYTES).max(largest);
        let slots = (RING_BYTES / slot_bytes).clamp(2, RING_BYTES / SLOT_BYTES);
        Self::new(device, slots, slot_bytes).map(Arc::new)
    }
}

/// Quantised experts that are never copied whole. The CPU multiplies with them where they lie, and they stream through a GPU.
pub struct MappedExperts {
    blocks: Option<Blocks>,
    experts: usize,
    outputs: usize,
    /// A matrix without rows, which holds the type, the number of columns, and the type's table on the ring's device.
    pattern: QuantMatrix,
    ring: Arc<UploadRing>,
}

impl MappedExperts {
    /// Experts of `[experts, outputs, inputs]` weights. Without blocks their values are unspecified, as for a memory plan.
    pub fn new(ring: &Arc<UploadRing>, quant: QuantType, shape: [usize; 3], blocks: Option<Blocks>) -> Result<Self> {
        let [experts, outputs, inputs] = shape;
        ensure!(CHECK, experts > 0 && outputs > 0, "experts of shape {shape:?} have no weights");
        check_shape(quant, experts.saturating_mul(outputs), inputs)?;
        let pattern = QuantMatrix::empty(ring.device(), quant, 0, inputs)?;
        let this = Self { blocks, experts, outputs, pattern, ring: ring.clone() };
        CHECK.at_most("an expert's size in bytes", this.expert_bytes(), ring.slot_bytes())?;
        let wanted = experts * this.expert_bytes();
        let found = this.blocks.as_deref().map_or(wanted, |blocks| blocks.as_ref().len());
        ensure!(CHECK, found == wanted, "experts of shape {shape:?} in {quant} take {wanted} bytes, not {found}");
        Ok(this)
    }

    /// As [`QuantMatrix::apply_experts`]. The tensors are on any CPU device, or on the ring's.
    pub fn apply(&self, assignment: &Assignment, input: ExpertInput, out: &Tensor) -> Result<()> {
        let product = ExpertMatmul { assignment, input, addend: None, out, transposed: false };
        if out.device().target().is_none() {
            return out.device().run(&InPlace { weights: self, product });
        }
        self.stream(product)
    }

    fn expert_bytes(&self) -> usize {
        self.outputs * file_row_bytes(self.pattern.quant_type, self.pattern.columns)
    }

    fn blocks_of(&self, experts: Range<usize>) -> Option<&[u8]> {
        let all = self.blocks.as_deref()?.as_ref();
        Some(&all[experts.start * self.expert_bytes()..experts.end * self.expert_bytes()])
    }

    fn check(&self, product: ExpertMatmul) -> Result<()> {
        let (found, wanted) = (product.assignment.experts, self.experts);
        ensure!(CHECK, found == wanted, "the assignment is to {found} experts, but there are {wanted}");
        product.check([self.outputs, self.pattern.columns])
    }

    /// Every expert is sent. To learn which are idle the host would have to wait for the router, and could not run ahead.
    fn stream(&self, product: ExpertMatmul) -> Result<()> {
        CHECK.operands(self.ring.device(), &product.operands())?;
        self.check(product)?;
        let pieces = self.experts.div_ceil(self.ring.slot_bytes() / self.expert_bytes());
        let step = self.experts.div_ceil(pieces);
        let matrix = self.pattern.with_rows(step * self.outputs)?;
        (0..self.experts).step_by(step).try_for_each(|first| {
            let experts = first..self.experts.min(first + step);
            let blocks = self.blocks_of(experts.clone()).unwrap_or_default();
            self.ring
                .with_slot(blocks, |slot| matrix.repack(&slot.narrow(0, 0, experts.len() * self.expert_bytes())?))?;
            Resident { matrix: &matrix, experts, outputs: self.outputs }.apply(product)
        })
    }
}

struct InPlace<'a> {
    weights: &'a MappedExperts,
    product: ExpertMatmul<'a>,
}

impl Op for InPlace<'_> {
    const NAME: &'static str = CHECK.0;

    fn operands(&self) -> Operands<'_> {
        self.product.operands()
    }

    fn check(&self, _: Checker) -> Result<()> {
        self.weights.check(self.product)
    }

    fn plan(&self, _: &mut Plan) -> Result<()> {
        Err(CHECK.unsupported("a GPU cannot read the host's memory".into()))
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let MappedExperts { experts, pattern, .. } = self.weights;
        if let Some(all) = self.weights.blocks_of(0..*experts) {
            let (quant, bytes) = (pattern.quant_type, self.weights.expert_bytes());
            self.product.on_cpu(host, 0..*experts, |expert, input| {
                blocks::matvec(quant, &all[expert * bytes..][..bytes], pattern.columns, input)
            });
        }
        Ok(())
    }
}
