//! The words that a table's rows may use: the ops that have variants, and their variants and layouts.
//!
//! They are part of the format of dispatch tables, so none may be removed or renamed.

/// What a table may say of an op.
pub(crate) struct Tunable {
    pub op: &'static str,
    pub variants: &'static [&'static str],
    pub layouts: &'static [&'static str],
    /// Whether the op fails when it cannot take a forced path. If not, it falls back to the tables, because a model has
    /// no other way to decode.
    pub is_strict: bool,
}

/// The quantised matvec.
pub(crate) const VECTOR: &str = "vector";

pub(crate) const MATMUL: Tunable = Tunable {
    op: "matmul",
    variants: &[
        "mma_large",
        "mma_small",
        "mma_wide",
        "mma_deep",
        "tile_large",
        "tile_small",
        "tile_scaled",
        "tile_vector4",
        "tile_vector1",
    ],
    layouts: &["nt", "nn", "tn"],
    is_strict: true,
};

pub(crate) const ATTENTION: Tunable = Tunable {
    op: "attention",
    variants: &["mma", "mma_narrow", "tile", "tile_scaled"],
    layouts: &["forward", "backward"],
    is_strict: true,
};

/// A tiled variant is named for the rows of its tile. The transposed product has fewer variants.
pub(crate) const QUANT_MATMUL: Tunable = Tunable {
    op: "quant_matmul",
    variants: &[
        "mma_256", "mma_128", "mma_64", "mma_32", "mma_16", "tile_128", "tile_64", "tile_32", "tile_16", VECTOR,
    ],
    layouts: &["nt", "nn", "grouped_nt", "grouped_nn"],
    is_strict: false,
};

/// The layout is that of the cache: quantised if its keys or its values are.
pub(crate) const DECODE_ATTENTION: Tunable =
    Tunable { op: "decode_attention", variants: &["mma", "tile"], layouts: &["float", "quantised"], is_strict: false };

pub(crate) const ALL: [Tunable; 4] = [MATMUL, ATTENTION, QUANT_MATMUL, DECODE_ATTENTION];

pub(crate) fn find(op: &str) -> Option<Tunable> {
    ALL.into_iter().find(|tunable| tunable.op == op)
}
