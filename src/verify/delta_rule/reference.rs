//! The delta rule for one value head of one sequence, token by token in f64.

/// A token's inputs, or their gradients.
pub struct Token {
    pub query: Vec<f64>,
    pub key: Vec<f64>,
    pub value: Vec<f64>,
    pub b: f64,
    pub a: f64,
}

/// A head's weights, or their gradients.
#[derive(Clone, Copy, Default)]
pub struct Head {
    pub a_log: f64,
    pub dt_bias: f64,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn length(x: &[f64]) -> f64 {
    (dot(x, x) + 1e-6).sqrt()
}

/// A token as the state meets it.
struct Step {
    query: Vec<f64>,
    key: Vec<f64>,
    beta: f64,
    decay: f64,
}

impl Step {
    /// Returns by how much the decayed column missed the value.
    fn advance(&self, column: &mut [f64], value: f64) -> f64 {
        column.iter_mut().for_each(|state| *state *= self.decay);
        let error = value - dot(column, &self.key);
        column.iter_mut().zip(&self.key).for_each(|(state, key)| *state += self.beta * error * key);
        error
    }
}

impl Head {
    fn log_decay(self, token: &Token) -> f64 {
        -self.a_log.exp() * (token.a + self.dt_bias).exp().ln_1p()
    }

    fn step(self, token: &Token) -> Step {
        let divided = |x: &[f64], by: f64| x.iter().map(|x| x / by).collect();
        Step {
            query: divided(&token.query, length(&token.query) * (token.query.len() as f64).sqrt()),
            key: divided(&token.key, length(&token.key)),
            beta: sigmoid(token.b),
            decay: self.log_decay(token).exp(),
        }
    }

    /// Each token's output. `state` is `[value_dim, key_dim]`.
    pub fn forward(self, tokens: &[Token], state: &mut [f64]) -> Vec<Vec<f64>> {
        let out = |token: &Token| {
            let step = self.step(token);
            let of_column = |(column, &value): (&mut [f64], _)| {
                step.advance(column, value);
                dot(column, &step.query)
            };
            state.chunks_mut(token.key.len()).zip(&token.value).map(of_column).collect()
        };
        tokens.iter().map(out).collect()
    }

    /// The gradients of a sequence that starts from zeros.
    pub fn backward(self, tokens: &[Token], of_out: &[Vec<f64>]) -> (Vec<Token>, Head) {
        let (key_dim, value_dim) = tokens.first().map_or((0, 0), |token| (token.key.len(), token.value.len()));
        let steps: Vec<_> = tokens.iter().map(|token| self.step(token)).collect();
        let zeros = || vec![0.0; key_dim];
        let mut of_steps =
            Vec::from_iter(tokens.iter().map(|_| Step { query: zeros(), key: zeros(), beta: 0.0, decay: 0.0 }));
        let mut of_values = vec![vec![0.0; value_dim]; tokens.len()];
        let (mut states, mut errors) = (vec![zeros(); tokens.len() + 1], vec![0.0; tokens.len()]);
        for column in 0..value_dim {
            let mut state = zeros();
            for (at, step) in steps.iter().enumerate() {
                errors[at] = step.advance(&mut state, tokens[at].value[column]);
                states[at + 1].copy_from_slice(&state);
            }
            let mut of_state = zeros();
            for (at, (step, of_step)) in steps.iter().zip(&mut of_steps).enumerate().rev() {
                let (before, after, of_out) = (&states[at], &states[at + 1], of_out[at][column]);
                of_state.iter_mut().zip(&step.query).for_each(|(of_state, query)| *of_state += of_out * query);
                let along_key = dot(&of_state, &step.key);
                let of_error = step.beta * along_key;
                of_step.beta += errors[at] * along_key;
                of_values[at][column] = of_error;
                for i in 0..key_dim {
                    of_step.query[i] += of_out * after[i];
                    of_step.key[i] += step.beta * errors[at] * of_state[i] - of_error * step.decay * before[i];
                    let of_decayed = of_state[i] - of_error * step.key[i];
                    of_step.decay += of_decayed * before[i];
                    of_state[i] = of_decayed * step.decay;
                }
            }
        }

        let through_norm = |x: &[f64], of_unit: &[f64], scale: f64| {
            let (length, along) = (length(x), dot(x, of_unit));
            x.iter().zip(of_unit).map(|(x, of_unit)| scale * (of_unit / length - x * along / length.powi(3))).collect()
        };
        let (mut of_tokens, mut of_head) = (Vec::new(), Head::default());
        for (((token, step), of_step), value) in tokens.iter().zip(steps).zip(of_steps).zip(of_values) {
            let of_log_decay = of_step.decay * step.decay;
            let a = of_log_decay * -self.a_log.exp() * sigmoid(token.a + self.dt_bias);
            of_head.a_log += of_log_decay * self.log_decay(token);
            of_head.dt_bias += a;
            let query = through_norm(&token.query, &of_step.query, (key_dim as f64).sqrt().recip());
            let (key, b) = (through_norm(&token.key, &of_step.key, 1.0), of_step.beta * step.beta * sigmoid(-token.b));
            of_tokens.push(Token { query, key, value, b, a });
        }
        (of_tokens, of_head)
    }
}
