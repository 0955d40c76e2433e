//! A mixture of experts' router: which experts each token goes to, and how their outputs come back to it.

mod assignment;
mod combine;

use std::ptr::null_mut;

use rayon::prelude::*;

pub use self::assignment::Assignment;
use crate::checker::{Checker, ensure};
use crate::params::router::{Choices, MAX_CHOICES, SortPairsParams};
use crate::runtime::maths::exp;
use crate::runtime::rowwise::MAX_ROWS;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// As for a matmul's groups.
const MAX_EXPERTS: usize = 65_535;

/// How tokens choose their experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Router {
    /// How many there are.
    pub experts: usize,
    /// How many each token takes, up to 32.
    pub chosen: usize,
    /// Whether a token's weights are scaled to add up to one.
    pub normalise: bool,
    /// Whether the experts' logits are followed by one more, whose sigmoid weights a shared expert.
    pub shared: bool,
}

/// What a [`Router`] made of some tokens. It stays on the device.
#[derive(Clone, Debug)]
pub struct Routing {
    router: Router,
    logits: Tensor,
    /// `[tokens, chosen]`, likeliest first.
    weights: Tensor,
    assignment: Assignment,
    scales: Option<Tensor>,
    scale_gradient: Option<Tensor>,
    biases: Option<Tensor>,
}

impl Router {
    /// How many logits a token has.
    pub fn logits(self) -> usize {
        self.experts + usize::from(self.shared)
    }

    /// Gives each token its likeliest experts, weighted by the softmax of contiguous f32 `[tokens, logits]`.
    ///
    /// Of equal logits the lower expert is taken. NaN and infinities count as the least and the greatest finite value, so
    /// a token always has that many different experts.
    pub fn route(self, logits: &Tensor) -> Result<Routing> {
        let (check, Self { experts, chosen, .. }) = (Checker(Routing::NAME), self);
        self.check(check)?;
        let [tokens, _] = check.rank("logits", logits)?;
        check.at_most("the number of tokens times their choices", tokens.saturating_mul(chosen), MAX_ROWS)?;
        let routing = Routing {
            router: self,
            logits: logits.clone(),
            weights: Tensor::empty(logits.device(), DType::F32, &[tokens, chosen])?,
            assignment: Assignment::empty(logits.device(), tokens, chosen, experts)?,
            scales: None,
            scale_gradient: None,
            biases: None,
        };
        logits.device().run(&routing)?;
        Ok(routing)
    }

    pub(super) fn check(self, check: Checker) -> Result<()> {
        let Self { experts, chosen, .. } = self;
        ensure!(check, (1..=experts).contains(&chosen), "a token cannot choose {chosen} of {experts} experts");
        check.at_most("the number of experts", experts, MAX_EXPERTS)?;
        check.at_most("the number of experts that a token chooses", chosen, MAX_CHOICES as usize)
    }
}

impl Routing {
    /// Which rows the experts compute.
    pub fn assignment(&self) -> &Assignment {
        &self.assignment
    }

    fn params(&self) -> Choices {
        Choices {
            logits: self.logits.pointer(),
            weights: self.weights.pointer(),
            logit_count: self.router.logits() as u32,
            normalise: self.router.normalise.into(),
            ..self.assignment.params()
        }
    }
}

impl Assignment {
    fn params(&self) -> Choices {
        Choices {
            logits: null_mut(),
            experts: self.pair_experts.pointer(),
            weights: null_mut(),
            rows: self.pair_rows.pointer(),
            tokens: self.tokens as u32,
            chosen: self.chosen as u32,
            expert_count: self.experts as u32,
            logit_count: 0,
            normalise: 0,
        }
    }
}

fn finite(logit: f32) -> f32 {
    if logit.is_nan() { f32::MIN } else { logit.clamp(f32::MIN, f32::MAX) }
}

impl Op for Routing {
    const NAME: &'static str = "route";

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().reads("logits", &self.logits);
        inputs.writes("weights", &self.weights).writes("the assignment", &self.assignment.storage)
    }

    fn check(&self, check: Checker) -> Result<()> {
        check.is("logits", &self.logits, DType::F32, &[self.assignment.tokens, self.router.logits()])?;
        check.contiguous("logits", &self.logits)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let Assignment { tokens, experts, offsets, row_tokens, row_experts, .. } = &self.assignment;
        let (choose, sort) = (plan.kernel("choose_experts")?, plan.kernel("sort_pairs")?);
        plan.launch(choose, [tokens.div_ceil(choose.tile[0]), 1, 1], self.params())?;
        let params = SortPairsParams {
            choices: self.params(),
            offsets: offsets.pointer(),
            row_tokens: row_tokens.pointer(),
            row_experts: row_experts.pointer(),
        };
        plan.launch(sort, [(experts + 1).div_ceil(sort.tile[0]), 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (Router { experts, chosen, normalise, .. }, logits) = (self.router, host.rows(&self.logits));
        let choose = |token| {
            // Adding zero makes the two zeros equal in the total order.
            let mut ranked: Vec<_> =
                logits.get(token).into_iter().map(|logit| finite(logit) + 0.0).zip(0..experts as u32).collect();
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
            let shares: Vec<_> = ranked.iter().map(|(logit, _)| exp(logit - ranked[0].0)).collect();
            let total: f32 = shares[..if normalise { chosen } else { experts }].iter().sum();
            ranked.into_iter().zip(shares).take(chosen).map(move |((_, expert), share)| (expert, share / total))
        };
        let tokens = (0..logits.count).into_par_iter().with_min_len(logits.per_task());
        let (choices, weights): (Vec<_>, Vec<_>) = tokens.flat_map_iter(choose).unzip();
        host.set_floats(&self.weights, &weights);
        self.assignment.sort(&choices, host);
        Ok(())
    }
}
