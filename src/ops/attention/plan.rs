//! One launch forward; backward, one for the queries and then one or two for the keys and values. Offsets on the
//! device, natural log sums and the sinks' gradient each add a small launch.

use super::sequences::Bounds;
use super::{Backward, HEAD_SIZES, Pass, Sizes, VARIANTS, offsets};
use crate::dispatch::Key;
use crate::params::attention::{AttentionParams, HeadsView, LogSumsParams, ScaleHeadsParams, SinkGradientParams};
use crate::runtime::copy::Copy;
use crate::runtime::{Op, Plan};
use crate::{DType, Result, Tensor};

const UNUSED: HeadsView = HeadsView { data: std::ptr::null_mut(), batch_stride: 0, head_stride: 0, token_stride: 0 };

pub fn plan(pass: &Pass, sizes: Sizes, plan: &mut Plan) -> Result<()> {
    let (args, Sizes { batches, queries, keys, heads, key_heads, head_size }) = (pass.args, sizes);
    let (dtype, [reach_back, reach_forward]) = (pass.out.dtype(), args.reach());
    let (sequences, longest) = args.sequences.map_or((batches, [queries, keys]), |packed| {
        (packed.count(), [packed.longest[0].min(queries), packed.longest[1].min(keys)])
    });
    let head = HEAD_SIZES.into_iter().find(|&size| size >= head_size).expect("the head size was checked");
    let layout = if pass.backward.is_some() { "backward" } else { "forward" };
    let key = Key { op: Pass::NAME, dtype, layout, head, lengths: [longest[0], longest[1], sequences * heads] };
    let first = if pass.backward.is_some() { "query_gradient" } else { "forward" };
    let variant =
        plan.choose(&key, VARIANTS.iter().copied(), |variant| format!("attention_{first}_{variant}_{dtype}_{head}"))?;

    let mut views = Views { plan, scales: variant == "tile_scaled", staged_outputs: Vec::new() };
    let mut params = AttentionParams {
        queries: views.input(args.inputs[0])?,
        keys: views.input(args.inputs[1])?,
        values: views.input(args.inputs[2])?,
        out: UNUSED,
        out_gradient: UNUSED,
        query_gradient: UNUSED,
        key_gradient: UNUSED,
        value_gradient: UNUSED,
        log_sums: Tensor::pointer_or_null(pass.log_sums),
        deltas: std::ptr::null_mut(),
        starts: std::ptr::null(),
        query_count: queries as i32,
        key_count: keys as i32,
        query_heads: heads as i32,
        group_size: (heads / key_heads) as i32,
        head_size: head_size as i32,
        row_blocks: 0,
        first_block: 0,
        reach_back: reach_back as i32,
        reach_forward: reach_forward as i32,
        scale: args.scale_for(head_size),
        soft_cap: args.soft_cap.unwrap_or(0.0),
        sinks: Tensor::pointer_or_null(args.sinks),
        log_sum_unit: args.log_sum_unit(),
    };
    // Each kernel is listed with its shape and its number of matrix products. A shape is the most rows that its blocks
    // own in a sequence, the heads of those rows, the most rows that they sweep, and how many times they sweep them.
    let by_queries = [longest[0], heads, longest[1], 1];
    let by_keys = [longest[1], key_heads, longest[0], heads / key_heads];
    let kernels = if let Some(Backward { out_gradient, gradients, .. }) = pass.backward {
        params.out = view(&views.plan.with_wide_rows(pass.out)?)?;
        params.out_gradient = views.input(out_gradient)?;
        params.query_gradient = views.output(gradients[0])?;
        params.key_gradient = views.output(gradients[1])?;
        params.value_gradient = views.output(gradients[2])?;
        params.deltas = views.plan.scratch(DType::F32, &[batches, heads, queries])?.pointer();
        if let Some(natural) = pass.log_sums.filter(|_| args.natural_log) {
            params.log_sums = to_base_2(views.plan, natural)?;
        }
        match head {
            ..=128 => vec![("query_gradient", by_queries, 3), ("key_value_gradient", by_keys, 4)],
            _ => vec![("query_gradient", by_queries, 3), ("key_gradient", by_keys, 3), ("value_gradient", by_keys, 2)],
        }
    } else {
        params.out = views.output(pass.out)?;
        vec![("forward", by_queries, 2)]
    };
    let Views { plan, staged_outputs, .. } = views;
    params.starts = match args.sequences.map(|packed| &packed.bounds) {
        None => std::ptr::null(),
        Some(Bounds::Checked { on_device, .. }) => on_device.pointer(),
        Some(Bounds::Offsets(offsets)) => offsets::plan(plan, offsets, longest, dtype, &params)?,
    };
    // For a profile, every sequence counts as the longest.
    let seen = |query: usize| {
        let (position, keys) = ((query + longest[1]) as i64 - longest[0] as i64, longest[1] as i64);
        ((position + reach_forward as i64 + 1).min(keys) - (position - reach_back as i64).max(0)).max(0) as usize
    };
    let scores = [batches, queries, heads, seen(longest[0] / 4).midpoint(seen(3 * longest[0] / 4))];
    for (name, [rows, heads, swept, sweeps], products) in kernels {
        let kernel = plan.kernel(&format!("attention_{name}_{variant}_{dtype}_{head}"))?;
        let row_blocks = rows.div_ceil(kernel.tile[0]);
        let blocks = (row_blocks * heads).saturating_mul(sequences);
        plan.multiplies(&[&scores[..], &[head_size, products]].concat());
        let swept = swept.min(reach_back + reach_forward + kernel.tile[0]);
        plan.launch_in_parts(
            kernel,
            [blocks, 1, 1],
            &[kernel.tile[0], swept, sweeps, head, products],
            |first_block| AttentionParams { row_blocks: row_blocks as i32, first_block, ..params },
        )?;
    }
    if let Some(gradient) = pass.backward.and_then(|backward| backward.of_sinks) {
        let AttentionParams { sinks, log_sums, deltas, query_heads, query_count, .. } = params;
        let (gradient, batches) = (gradient.pointer(), batches as i64);
        let params =
            SinkGradientParams { sinks, log_sums, deltas, gradient, batches, heads: query_heads, queries: query_count };
        plan.launch(plan.kernel("attention_sink_gradient")?, [heads, 1, 1], params)?;
    }
    staged_outputs.iter().try_for_each(|(from, to)| Copy { from, to }.plan(plan))
}

/// A copy of the log sums in scratch memory. The keys' kernel has no register to spare for converting them itself.
fn to_base_2(plan: &mut Plan, natural: &Tensor) -> Result<*mut f32> {
    let kernel = plan.kernel("attention_log_sums_to_base_2")?;
    let (base_2, count) = (plan.scratch(DType::F32, natural.shape())?.pointer(), natural.len());
    let params = LogSumsParams { natural: natural.pointer(), base_2, count: count as i64 };
    plan.launch(kernel, [count.div_ceil(kernel.tile[0]), 1, 1], params).map(|()| base_2)
}

/// Describes tensors to the kernels. A tensor that they cannot access 16 bytes at a time is staged in scratch memory.
struct Views<'a, 'p, 't> {
    plan: &'a mut Plan<'p>,
    /// Whether the inputs become scaled f16: see `hip/attention/scaled.h`.
    scales: bool,
    staged_outputs: Vec<(Tensor, &'t Tensor)>,
}

impl<'t> Views<'_, '_, 't> {
    fn input(&mut self, tensor: &Tensor) -> Result<HeadsView> {
        let tensor = self.plan.with_wide_rows(tensor)?.with_rank(4)?;
        if !self.scales {
            return view(&tensor);
        }
        let [batches, tokens, heads, size] = [0, 1, 2, 3].map(|axis| tensor.shape()[axis]);
        // The copy is stored head by head, so that the stride between tokens stays within its limit for any number of
        // heads.
        let scaled = self.plan.scratch(DType::F16, &[batches, heads, tokens, size + 8])?.transpose(1, 2)?;
        let (kernel, to) = (self.plan.kernel("attention_scale")?, view(&scaled)?);
        let params = ScaleHeadsParams {
            from: view(&tensor)?,
            to,
            tokens: tokens as i32,
            heads: heads as i32,
            head_size: size as i32,
        };
        self.plan.moves([&tensor, &scaled]);
        self.plan.launch(kernel, [batches * heads * tokens.div_ceil(kernel.tile[0]), 1, 1], params)?;
        Ok(to)
    }

    fn output(&mut self, tensor: &'t Tensor) -> Result<HeadsView> {
        if tensor.has_rows_aligned_to(16) {
            return view(tensor);
        }
        let scratch = self.plan.scratch(tensor.dtype(), tensor.shape())?;
        self.staged_outputs.push((scratch.clone(), tensor));
        view(&scratch)
    }
}

fn view(tensor: &Tensor) -> Result<HeadsView> {
    let tensor = tensor.with_rank(4)?;
    let (batch_stride, token_stride, head_stride) = (tensor.step(0), tensor.step(1) as i32, tensor.step(2));
    Ok(HeadsView { data: tensor.pointer(), batch_stride, head_stride, token_stride })
}

#[cfg(all(test, simulator))]
mod tests {
    use super::*;
    use crate::Attention;
    use crate::catalog::Build;
    use crate::checker::Checker;
    use crate::runtime::plan::Step;

    /// An RX 6700 XT has 20 workgroup processors. Every block counts as if it saw all keys.
    #[test]
    fn no_launch_of_a_long_backward_pass_nears_the_watchdog() {
        const TOKENS: usize = 131_072;
        let device = Build::find("gfx1031", true).unwrap().offline_device(20).unwrap();
        for (key_heads, causal) in [(32, true), (8, true), (8, false), (4, false)] {
            let tensor = |heads| Tensor::empty(&device, DType::BF16, &[TOKENS, heads, 128]).unwrap();
            let [queries, out, out_gradient, of_queries] = [32; 4].map(tensor);
            let [keys, values, of_keys, of_values] = [key_heads; 4].map(tensor);
            let log_sums = Tensor::empty(&device, DType::F32, &[32, TOKENS]).unwrap();
            let backward = Backward {
                out_gradient: &out_gradient,
                gradients: [&of_queries, &of_keys, &of_values],
                of_sinks: None,
            };
            let args = Attention::new(&queries, &keys, &values).causal(causal);
            let pass = Pass { args, out: &out, log_sums: Some(&log_sums), backward: Some(backward) };
            let mut plan = Plan::new(&device, device.gpu().unwrap(), Checker(Pass::NAME));
            pass.plan(&mut plan).unwrap();

            let mut rows = [0; 2];
            for step in plan.steps() {
                let Step::Launch { kernel, grid: [blocks, 1, 1], .. } = step else { panic!("only launches along x") };
                let (index, products) = match kernel.name {
                    name if name.contains("query_gradient") => (0, 3),
                    name if name.contains("key_value_gradient") => (1, 4 * 32 / key_heads),
                    _ => continue,
                };
                let own_rows = *blocks as usize * kernel.tile[0];
                // A block has one unit to itself at best.
                let busy_rows = (*blocks as usize).next_multiple_of(20) * kernel.tile[0];
                let seconds = (2 * busy_rows * TOKENS * 128 * products) as f64 / 5e12;
                assert!(seconds <= 0.5, "{} takes {seconds} s with {key_heads} key heads", kernel.name);
                rows[index] += own_rows;
            }
            assert_eq!(rows, [TOKENS * 32, TOKENS * key_heads]);
        }
    }
}
