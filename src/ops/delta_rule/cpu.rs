//! The delta rule on the CPU, token by token: without matrix units or lanes to keep busy, chunks would save nothing.

use rayon::prelude::*;

use super::{Backward, DeltaHeads, DeltaRule, Forward};
use crate::params::recurrent::Run;
use crate::runtime::Host;
use crate::runtime::host::{Rows, dot, vectorised};
use crate::runtime::maths::{add, sigmoid};
use crate::{Result, Tensor};

/// One head's gates at one token.
#[derive(Clone, Copy)]
struct Gates {
    beta: f32,
    log_decay: f32,
    decay: f32,
    /// `1 - beta`, without the cancellation.
    rest: f32,
    /// The derivative of `log_decay` by `a`.
    slope: f32,
}

/// Views whose rows are single heads.
fn split(heads: DeltaHeads, qkv: &Tensor) -> Result<[Tensor; 3]> {
    let part = |index: usize, width, size| qkv.narrow(1, index * heads.key_width(), width)?.unflatten(1, size);
    let keys = |index| part(index, heads.key_width(), heads.key_dim);
    Ok([keys(0)?, keys(1)?, part(2, heads.value_width(), heads.value_dim)?])
}

struct Inputs<'a> {
    heads: DeltaHeads,
    queries: Rows<'a>,
    keys: Rows<'a>,
    values: Rows<'a>,
    gates: Vec<f32>,
    a_log: Vec<f32>,
    dt_bias: Vec<f32>,
}

impl<'a> Inputs<'a> {
    fn new(rule: DeltaRule, parts: &'a [Tensor; 3], host: &'a Host) -> Self {
        let [queries, keys, values] = parts.each_ref().map(|part| host.rows(part));
        let [gates, a_log, dt_bias] = [rule.gates, rule.a_log, rule.dt_bias].map(|tensor| host.floats(tensor));
        Self { heads: rule.heads, queries, keys, values, gates, a_log, dt_bias }
    }

    fn query_scale(&self) -> f32 {
        (self.heads.key_dim as f32).sqrt().recip()
    }

    /// The query and the key, normalised.
    fn unit_heads(&self, token: usize, key_head: usize) -> [Vec<f32>; 2] {
        [(self.queries, self.query_scale()), (self.keys, 1.0)].map(|(rows, scale)| {
            let mut head = rows.get(token * self.heads.key_heads + key_head);
            let factor = inverse_length(&head) * scale;
            multiply(&mut head, factor);
            head
        })
    }

    fn gates(&self, token: usize, head: usize) -> Gates {
        let [b, a] = [0, 1].map(|which| self.gates[(2 * token + which) * self.heads.value_heads + head]);
        let (step, rate) = (a + self.dt_bias[head], self.a_log[head].exp());
        let log_decay = -rate * (step.max(0.0) + (-step.abs()).exp().ln_1p());
        Gates { beta: sigmoid(b), rest: sigmoid(-b), log_decay, decay: log_decay.exp(), slope: -rate * sigmoid(step) }
    }
}

fn inverse_length(head: &[f32]) -> f32 {
    (dot(head, head) + 1e-6).sqrt().recip()
}

#[inline(always)]
fn multiply(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

/// Takes one column of the state past a token, and returns how much of the key it added.
#[inline(always)]
fn advance(column: &mut [f32], key: &[f32], value: f32, gates: Gates) -> f32 {
    let correction = gates.beta * (value - gates.decay * dot(column, key));
    column.iter_mut().zip(key).for_each(|(state, key)| *state = *state * gates.decay + correction * key);
    correction
}

/// Every pair of a run and one of `heads` heads.
fn tasks(runs: &[Run], heads: usize) -> impl IndexedParallelIterator<Item = (&Run, usize)> {
    (0..runs.len() * heads).into_par_iter().map(move |task| (&runs[task / heads], task % heads))
}

pub(super) fn forward(op: &Forward, host: &Host) -> Result<()> {
    let heads @ DeltaHeads { value_heads, key_dim, value_dim, .. } = op.rule.heads;
    let (parts, out) = (split(heads, op.rule.qkv)?, op.out.unflatten(1, value_dim)?);
    let (inputs, out) = (Inputs::new(op.rule, &parts, host), host.rows(&out));
    let memory = op.memory.map(|memory| host.rows(memory));
    tasks(&op.rule.spans.whole.runs, value_heads).for_each(|(run, head)| {
        let mut state = vec![0.0; key_dim * value_dim];
        if let Some((memory, row)) = memory.zip(run.resumed_row()) {
            memory.read(row * value_heads + head, &mut state);
        }
        let step = |state: &mut [f32], token: usize| {
            let ([query, key], gates) = (inputs.unit_heads(token, head / heads.per_key()), inputs.gates(token, head));
            let mut values = inputs.values.get(token * value_heads + head);
            vectorised(
                #[inline(always)]
                || {
                    for (column, value) in state.chunks_exact_mut(key_dim).zip(&mut values) {
                        advance(column, &key, *value, gates);
                        *value = dot(column, &query);
                    }
                },
            );
            // SAFETY: this head of this run's tokens belongs to this task.
            unsafe { out.write(token * value_heads + head, &values) };
        };
        run.range().take(run.kept as usize).for_each(|token| step(&mut state, token));
        if let Some((memory, row)) = memory.zip(run.row()) {
            // SAFETY: no other run has this state, and no other task this head of it.
            unsafe { memory.write(row * value_heads + head, &state) };
        }
        run.range().skip(run.kept as usize).for_each(|token| step(&mut state, token));
    });
    Ok(())
}

/// One token of one value head, on the way back.
struct Token {
    gates: Gates,
    /// Each becomes its own gradient.
    values: Vec<f32>,
    of_out: Vec<f32>,
    of_b: f32,
    of_log_decay: f32,
}

/// Sends one column's gradient back through a run, and adds to the gradients of the normalised heads. Only this column's
/// states are kept, in `states`, which starts with one of zeros.
#[inline(always)]
fn pull_back_column(
    column: usize,
    tokens: &mut [Token],
    units: &[[Vec<f32>; 2]],
    of_units: &mut [[Vec<f32>; 2]],
    states: &mut [f32],
) {
    let size = states.len() / (tokens.len() + 1);
    let mut corrections = Vec::with_capacity(tokens.len());
    for (at, (token, [_, key])) in tokens.iter().zip(units).enumerate() {
        states.copy_within(at * size..(at + 1) * size, (at + 1) * size);
        corrections.push(advance(&mut states[(at + 1) * size..][..size], key, token.values[column], token.gates));
    }
    let mut of_state = vec![0.0; size];
    for (at, token) in tokens.iter_mut().enumerate().rev() {
        let ([query, key], [of_query, of_key], gates) = (&units[at], &mut of_units[at], token.gates);
        let (before, after) = states[at * size..][..2 * size].split_at(size);
        add_scaled(of_query, token.of_out[column], after);
        add_scaled(&mut of_state, token.of_out[column], query);
        let of_correction = dot(&of_state, key);
        let of_value = gates.beta * of_correction;
        add_scaled(of_key, corrections[at], &of_state);
        add_scaled(of_key, -of_value * gates.decay, before);
        add_scaled(&mut of_state, -of_value, key);
        multiply(&mut of_state, gates.decay);
        token.values[column] = of_value;
        token.of_b += gates.rest * of_correction * corrections[at];
        token.of_log_decay += dot(&of_state, before);
    }
}

/// Turns the gradient of `scale` times a normalised head into the gradient of the head before it was normalised.
fn pull_back_norm(gradient: &mut [f32], head: &[f32], scale: f32) {
    let factor = inverse_length(head);
    add_scaled(gradient, -dot(gradient, head) * factor * factor, head);
    multiply(gradient, factor * scale);
}

pub(super) fn backward(op: &Backward, host: &Host) -> Result<()> {
    let heads @ DeltaHeads { key_heads, value_heads, key_dim, value_dim } = op.rule.heads;
    let (parts, of_parts) = (split(heads, op.rule.qkv)?, split(heads, op.gradients.qkv)?);
    let (of_out, of_gates) = (op.out_gradient.unflatten(1, value_dim)?, op.gradients.gates.unflatten(1, 1)?);
    let (inputs, of_out, of_gates) = (Inputs::new(op.rule, &parts, host), host.rows(&of_out), host.rows(&of_gates));
    let [of_queries, of_keys, of_values] = of_parts.each_ref().map(|part| host.rows(part));

    let of_task = |(run, key_head): (&Run, usize)| {
        let units: Vec<_> = run.range().map(|token| inputs.unit_heads(token, key_head)).collect();
        let mut of_units = vec![[vec![0.0; key_dim], vec![0.0; key_dim]]; units.len()];
        let (mut states, mut of_weights) = (vec![0.0; (units.len() + 1) * key_dim], Vec::new());
        for head in key_head * heads.per_key()..(key_head + 1) * heads.per_key() {
            let read = |token: usize| {
                let [values, of_out] = [inputs.values, of_out].map(|rows| rows.get(token * value_heads + head));
                Token { gates: inputs.gates(token, head), values, of_out, of_b: 0.0, of_log_decay: 0.0 }
            };
            let mut tokens: Vec<_> = run.range().map(read).collect();
            for column in 0..value_dim {
                vectorised(
                    #[inline(always)]
                    || pull_back_column(column, &mut tokens, &units, &mut of_units, &mut states),
                );
            }
            let mut sums = [0.0; 2];
            for (index, token) in run.range().zip(tokens) {
                let of_a = token.of_log_decay * token.gates.slope;
                add(&mut sums, &[token.of_log_decay * token.gates.log_decay, of_a]);
                // SAFETY: this key head's value heads, in this run's tokens, belong to this task.
                unsafe {
                    of_values.write(index * value_heads + head, &token.values);
                    of_gates.write(2 * index * value_heads + head, &[token.of_b]);
                    of_gates.write((2 * index + 1) * value_heads + head, &[of_a]);
                }
            }
            of_weights.push(sums);
        }
        for (token, [mut of_query, mut of_key]) in run.range().zip(of_units) {
            let row = token * key_heads + key_head;
            pull_back_norm(&mut of_query, &inputs.queries.get(row), inputs.query_scale());
            pull_back_norm(&mut of_key, &inputs.keys.get(row), 1.0);
            // SAFETY: this key head, in this run's tokens, belongs to this task.
            unsafe {
                of_queries.write(row, &of_query);
                of_keys.write(row, &of_key);
            }
        }
        of_weights
    };
    let of_weights = tasks(&op.rule.spans.whole.runs, key_heads).map(of_task).collect::<Vec<_>>().concat();

    for (which, gradient) in op.gradients.weights.into_iter().flat_map(<[_; 2]>::from).enumerate() {
        let mut sums = host.floats(gradient);
        of_weights.iter().enumerate().for_each(|(index, parts)| sums[index % value_heads] += parts[which]);
        host.set_floats(gradient, &sums);
    }
    Ok(())
}
