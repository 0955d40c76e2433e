//! A whole layer of quantised experts in three launches, for the few tokens of a decoding step.

use std::ptr::null_mut;

use crate::checker::{Checker, ensure};
use crate::ops::gated_activation::Activation;
use crate::ops::quant::matvec::{MAX_NORMED_ROW, MAX_ROW_IN_LDS, rounded_rows};
use crate::ops::quant::{GROUP, NormedInput, PostNorm, QuantMatrix, float_rows};
use crate::ops::rms_norm::RmsNormLayer;
use crate::ops::router::Router;
use crate::params::experts::{ExpertDownParams, ExpertGateUpParams, GatedExperts, RouterLogitsParams};
use crate::params::quant::{MAX_RANKED_EXPERTS, QuantWeights};
use crate::params::router::Choices;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// Each token reads its own experts. With more tokens than this, it pays to sort them by expert.
const MAX_TOKENS: usize = 8;

/// The weights of `down(activation(gate(x)) * up(x))`, for one expert or for several that lie one below the other.
#[derive(Clone, Copy)]
pub struct GatedWeights<'a> {
    /// Without `ups`, each expert's gates are followed by its ups.
    pub gates: &'a QuantMatrix,
    /// The ups, if they are not in the same matrix as the gates.
    pub ups: Option<&'a QuantMatrix>,
    /// Its columns are an expert's width.
    pub downs: &'a QuantMatrix,
}

/// A norm, a router, its experts, and perhaps a shared expert.
#[derive(Clone, Copy)]
pub struct ExpertLayer<'a> {
    /// The norm of the input.
    pub norm: RmsNormLayer<'a>,
    /// How tokens choose.
    pub router: Router,
    /// `[logits, hidden]`, of the input's type.
    pub router_weights: &'a Tensor,
    /// The experts that tokens choose among.
    pub routed: GatedWeights<'a>,
    /// The shared expert. It has either a gate in the router or [an output of its own](ExpertOptions::shared_out).
    pub shared: Option<GatedWeights<'a>>,
}

/// What only some models' layers have. All tensors are of the input's type.
#[derive(Clone, Copy)]
pub struct ExpertOptions<'a> {
    /// SiLU by default.
    pub activation: Activation,
    /// A post norm that has not been computed yet, and is first computed into the input.
    pub post_norm: Option<PostNorm<'a>>,
    /// The weight that the router takes in place of the norm's.
    pub router_norm: Option<&'a Tensor>,
    /// The same for the shared expert.
    pub shared_norm: Option<&'a Tensor>,
    /// It multiplies the router's product.
    pub logit_scale: f32,
    /// `[logits]`, which is added after that.
    pub router_bias: Option<&'a Tensor>,
    /// `[experts]`, as in [`Routing::with_scales`](crate::internal::Routing::with_scales).
    pub scales: Option<&'a Tensor>,
    /// The biases of the routed experts' gates and of their ups, each `[experts, width]`.
    pub gate_up_biases: Option<[&'a Tensor; 2]>,
    /// `[experts, hidden]`
    pub down_biases: Option<&'a Tensor>,
    /// Where a shared expert without a gate leaves its output, which is then no part of the sum.
    pub shared_out: Option<&'a Tensor>,
}

impl Default for ExpertOptions<'_> {
    fn default() -> Self {
        Self {
            activation: Activation::Silu,
            post_norm: None,
            router_norm: None,
            shared_norm: None,
            logit_scale: 1.0,
            router_bias: None,
            scales: None,
            gate_up_biases: None,
            down_biases: None,
            shared_out: None,
        }
    }
}

/// What the first two launches leave for the last.
pub(crate) struct Intermediates {
    /// `[tokens, logits]`
    pub logits: Tensor,
    /// Both `[tokens, chosen]`, likeliest first. The weights include the experts' scales.
    pub experts: Tensor,
    pub weights: Tensor,
    /// `[tokens, the widths of all choices and of the shared expert]`
    pub activations: Tensor,
}

impl<'a> GatedWeights<'a> {
    fn width(self) -> usize {
        self.downs.columns
    }

    fn matrices(self) -> impl Iterator<Item = &'a QuantMatrix> {
        [self.gates, self.downs].into_iter().chain(self.ups)
    }

    fn check(self, check: Checker, experts: usize, hidden: usize) -> Result<()> {
        let of_gates = experts * self.width() * if self.ups.is_some() { 1 } else { 2 };
        let wanted = [[of_gates, hidden], [experts * hidden, self.width()], [of_gates, hidden]];
        for ((name, matrix), wanted) in ["gates", "downs", "ups"].iter().zip(self.matrices()).zip(wanted) {
            let found = [matrix.rows, matrix.columns];
            ensure!(check, found == wanted, "the {name} of {experts} experts must be {wanted:?}, but are {found:?}");
        }
        Ok(())
    }

    fn params(self, biases: Option<[&Tensor; 2]>) -> GatedExperts {
        let (width, ups) = (self.width() as u32, self.ups.unwrap_or(self.gates).params());
        let first_up = if self.ups.is_some() { 0 } else { width };
        let [gate_biases, up_biases] = [0, 1].map(|index| float_rows(biases.map(|biases| biases[index])));
        GatedExperts {
            gates: self.gates.params(),
            ups,
            width,
            expert_rows: width + first_up,
            first_up,
            gate_biases,
            up_biases,
        }
    }
}

impl ExpertLayer<'_> {
    /// Whether [`decode`](Self::decode) takes this input. The separate ops take any.
    pub fn can_decode(&self, input: &Tensor) -> bool {
        let is_of_one_type = |of: GatedWeights| of.ups.is_none_or(|ups| ups.quant_type == of.gates.quant_type);
        input.device().gpu().is_some()
            && matches!(input.shape(), [..=MAX_TOKENS, ..=MAX_NORMED_ROW])
            && self.router.experts <= MAX_RANKED_EXPERTS as usize
            && self.all_widths() <= MAX_ROW_IN_LDS
            && self.shared.into_iter().chain([self.routed]).all(is_of_one_type)
    }

    /// `out = residual + the weighted sum of the experts' outputs for norm(input)`. Both products round their input to 8
    /// bits, and no bit of a token's result depends on the other tokens.
    pub fn decode(
        &self,
        options: &ExpertOptions,
        input: &Tensor,
        residual: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        self.decode_with_intermediates(options, input, residual, out).map(drop)
    }

    pub(crate) fn decode_with_intermediates(
        &self,
        options: &ExpertOptions,
        input: &Tensor,
        residual: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<Intermediates> {
        let check = Checker(Decode::NAME);
        self.router.check(check)?;
        let [tokens, _] = check.rank("input", input)?;
        ensure!(check, self.can_decode(input), "{input:?} needs the separate ops");
        // Only for one token is the post norm part of the first launch.
        let mut options = *options;
        options.post_norm.take_if(|_| tokens != 1).map_or(Ok(()), |post_norm| post_norm.run(input))?;
        let new = |dtype, width| Tensor::empty(out.device(), dtype, &[tokens, width]);
        let between = Intermediates {
            logits: new(DType::F32, self.router.logits())?,
            experts: new(DType::U32, self.router.chosen)?,
            weights: new(DType::F32, self.router.chosen)?,
            activations: new(DType::F32, self.all_widths())?,
        };
        out.device().run(&Decode { layer: self, options, input, residual, between: &between, out })?;
        Ok(between)
    }

    fn all_widths(&self) -> usize {
        self.router
            .chosen
            .saturating_mul(self.routed.width())
            .saturating_add(self.shared.map_or(0, GatedWeights::width))
    }
}

struct Decode<'a> {
    layer: &'a ExpertLayer<'a>,
    options: ExpertOptions<'a>,
    input: &'a Tensor,
    residual: Option<&'a Tensor>,
    between: &'a Intermediates,
    out: &'a Tensor,
}

impl Op for Decode<'_> {
    const NAME: &'static str = "decode_experts";

    fn operands(&self) -> Operands<'_> {
        let ExpertLayer { norm, router_weights, routed, shared, .. } = *self.layer;
        let matrices = shared.into_iter().chain([routed]).flat_map(GatedWeights::matrices);
        let operands = matrices.fold(Operands::default(), |all, matrix| all.reads("the experts", &matrix.storage));
        let operands = operands.reads("the norm's weight", norm.weight).reads("the router's weights", router_weights);
        let ExpertOptions { router_norm, shared_norm, router_bias, scales, down_biases, shared_out, .. } = self.options;
        let biases = self.options.gate_up_biases.into_iter().flatten().chain(router_bias).chain(down_biases);
        let operands = biases.fold(operands, |all, biases| all.reads("the biases", biases)).reads("the scales", scales);
        let operands = operands.reads("the router's norm", router_norm).reads("the shared expert's norm", shared_norm);
        // The last launch may read what the first one wrote.
        let residual = self
            .residual
            .filter(|residual| !residual.is_same_view(self.input) || residual.device() != self.input.device());
        let operands = PostNorm::add_operands(self.options.post_norm, self.input, operands);
        operands.reads_or_is("residual", residual, self.out).writes("out", self.out).writes("shared_out", shared_out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let ExpertLayer { norm, router, router_weights, routed, shared } = *self.layer;
        let (dtype, shape @ [_, hidden]) = norm.check(check, self.input)?;
        check.chunked_as("the router's weights", router_weights, dtype, [router.logits(), hidden])?;
        check.chunked_as("residual", self.residual, dtype, shape)?;
        check.chunked_as("out", self.out, dtype, shape)?;
        let options = self.options;
        options.post_norm.map_or(Ok(()), |post_norm| post_norm.check(check, dtype, shape))?;
        check.chunked_as("the router's norm", options.router_norm, dtype, [hidden])?;
        check.chunked_as("the shared expert's norm", options.shared_norm, dtype, [hidden])?;
        options.router_bias.map_or(Ok(()), |of| check.one_per_row("the router's bias", of, dtype, router.logits()))?;
        options.scales.map_or(Ok(()), |scales| check.one_per_row("the scales", scales, dtype, router.experts))?;
        for biases in options.gate_up_biases.into_iter().flatten() {
            check.chunked_as("the biases of the gates and ups", biases, dtype, [router.experts, routed.width()])?;
        }
        check.chunked_as("the biases of the downs", options.down_biases, dtype, [router.experts, hidden])?;
        check.chunked_as("shared_out", options.shared_out, dtype, shape)?;
        match options.shared_out {
            None => ensure!(check, router.shared == shared.is_some(), "a shared expert and its gate come together"),
            Some(_) => {
                ensure!(check, shared.is_some() && !router.shared, "shared_out needs a shared expert without a gate")
            }
        }
        routed.check(check, router.experts, hidden)?;
        shared.map_or(Ok(()), |shared| shared.check(check, 1, hidden))
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (ExpertLayer { norm, router, router_weights, routed, shared }, input) = (*self.layer, self.input);
        let ([tokens, hidden], all_widths) = ([input.shape()[0], input.shape()[1]], self.layer.all_widths() as u32);
        let (options, norm_count) = (self.options, 1 + usize::from(self.options.shared_norm.is_some()));
        let rounded = rounded_rows(plan, tokens * norm_count, hidden / GROUP)?;
        let router_norm = RmsNormLayer { weight: options.router_norm.unwrap_or(norm.weight), ..norm };
        let kernel = plan.kernel_for("router_logits", input.dtype())?;
        let params = RouterLogitsParams {
            input: NormedInput { norm: router_norm, input, post_norm: options.post_norm }.params(),
            expert_norms: [norm.weight.pointer(), options.shared_norm.unwrap_or(norm.weight).pointer()],
            router: router_weights.pointer(),
            bias: Tensor::pointer_or_null(options.router_bias),
            input_stride: input.step(0),
            router_stride: router_weights.step(0),
            logits: self.between.logits.pointer(),
            rounded,
            groups: (hidden / GROUP) as u32,
            logit_count: router.logits() as u32,
            norm_count: norm_count as u32,
            logit_scale: options.logit_scale,
        };
        plan.moves([router_weights]);
        plan.launch(kernel, [router.logits().div_ceil(kernel.tile[1]) + norm_count, 1, tokens], params)?;

        let choices = Choices {
            logits: self.between.logits.pointer(),
            experts: self.between.experts.pointer(),
            weights: self.between.weights.pointer(),
            rows: null_mut(),
            tokens: tokens as u32,
            chosen: router.chosen as u32,
            expert_count: router.experts as u32,
            logit_count: router.logits() as u32,
            normalise: router.normalise.into(),
        };
        let (kernel, activations, last) =
            (plan.kernel("expert_gate_up")?, self.between.activations.pointer(), shared.unwrap_or(routed));
        let params = ExpertGateUpParams {
            experts: [routed.params(options.gate_up_biases), last.params(None)],
            choices,
            scales: float_rows(options.scales),
            norm_count: norm_count as u32,
            curve: options.activation.curve(),
            input: rounded,
            activations,
            all_widths,
        };
        let (across, slots) =
            (routed.width().max(last.width()).div_ceil(kernel.tile[1]), router.chosen + usize::from(shared.is_some()));
        let busy = router.experts.min(tokens * router.chosen);
        let bytes = |of: GatedWeights, experts: usize| {
            [of.gates.bytes_of_rows(2 * experts * of.width()), of.downs.bytes_of_rows(experts * hidden)]
        };
        let (of_routed, of_shared) = (bytes(routed, busy), bytes(last, usize::from(shared.is_some())));
        plan.moves_bytes(of_routed[0] + of_shared[0]);
        plan.launch(kernel, [across, slots, tokens], params)?;

        let kernel = plan.kernel("expert_down")?;
        let params = ExpertDownParams {
            routed: routed.downs.params(),
            shared: shared.map_or(QuantWeights { rows: 0, ..routed.downs.params() }, |shared| shared.downs.params()),
            choices,
            activations,
            residual: float_rows(self.residual),
            out: float_rows(self.out),
            biases: float_rows(options.down_biases),
            shared_out: float_rows(options.shared_out),
            all_widths,
            outputs: hidden as u32,
        };
        plan.moves_bytes(of_routed[1] + of_shared[1]);
        plan.launch(kernel, [hidden.div_ceil(kernel.tile[1]), 1, tokens], params)
    }

    fn cpu(&self, _: &Host) -> Result<()> {
        Err(Checker(Self::NAME).unsupported("the CPU has no launches to save, and takes the separate ops".into()))
    }
}
