//! Guesses that a text goes on as it did after an earlier occurrence of its last tokens.
//!
//! Occurrences are found as in an LZ77 compressor: by a hash of three tokens, with a chain through the earlier positions that
//! have the same hash. Every guess is scored against the token that really came, even if no pass checked it. So learning how
//! far a match of some length can be trusted costs no row of any pass.

/// The shortest match, and the tokens in a hash.
const MIN_MATCH: usize = 3;
/// Matches are compared up to this length.
const MAX_MATCH: usize = 32;
/// The most occurrences that a lookup compares, the latest first.
const MAX_CANDIDATES: usize = 16;
const HASH_BITS: u32 = 16;
/// The first estimates of how often the next token follows a match of 3, 4, 8, 16 and 32 tokens or more.
const FIRST_HIT_RATES: [f32; 5] = [0.3, 0.5, 0.75, 0.9, 0.97];
/// The weight of the latest token in those estimates.
const LEARNING_RATE: f32 = 1.0 / 16.0;

/// An earlier occurrence of the text's last `length` tokens.
#[derive(Clone, Copy)]
struct Match {
    /// The position of the token that followed it.
    next: usize,
    length: usize,
}

/// The n-grams of one sequence, which may only grow.
pub struct NgramIndex {
    /// For each hash, the latest position that follows such an n-gram, or 0.
    latest: Vec<u32>,
    /// For each position, the one before it with the same hash, or 0.
    earlier: Vec<u32>,
    /// The longest match at the end of the tokens so far.
    best: Option<Match>,
    hit_rates: [f32; FIRST_HIT_RATES.len()],
}

impl NgramIndex {
    pub fn new(prompt: &[u32]) -> Self {
        let mut index =
            Self { latest: vec![0; 1 << HASH_BITS], earlier: vec![0], best: None, hit_rates: FIRST_HIT_RATES };
        (1..=prompt.len()).for_each(|end| index.insert(&prompt[..end]));
        index.best = index.longest_match(prompt, None);
        index
    }

    /// Takes in those of `tokens` that are new, and learns from whether each would have been guessed.
    pub fn extend(&mut self, tokens: &[u32]) {
        for end in self.earlier.len()..=tokens.len() {
            let mut continued = None;
            if let Some(Match { next, length }) = self.best {
                let (is_hit, rate) = (tokens[next] == tokens[end - 1], &mut self.hit_rates[bucket(length)]);
                *rate += LEARNING_RATE * (f32::from(is_hit) - *rate);
                continued = is_hit.then_some(next + 1);
            }
            self.insert(&tokens[..end]);
            self.best = self.longest_match(&tokens[..end], continued);
        }
    }

    /// Up to `most` tokens that may follow `tokens`, all of which it has taken in. It stops where the chance that the whole
    /// guess is right falls below `min_chance`.
    pub fn guess(&self, tokens: &[u32], most: usize, min_chance: f32) -> Vec<u32> {
        let Some(Match { next, length }) = self.best else { return Vec::new() };
        let chances = (length..length + most).scan(1.0, |chance, length| {
            *chance *= self.hit_rates[bucket(length)];
            Some(*chance)
        });
        let count = chances.take_while(|&chance| chance >= min_chance).count();
        // A match that runs into the end of the text is a loop.
        tokens[next..].iter().copied().cycle().take(count).collect()
    }

    /// Adds the n-gram at the end of `tokens`.
    fn insert(&mut self, tokens: &[u32]) {
        let replace = |ngram| std::mem::replace(&mut self.latest[hash(ngram)], tokens.len() as u32);
        self.earlier.push(tokens.last_chunk().map_or(0, replace));
    }

    /// Of equal matches, the one that is being `continued` wins, and then the latest.
    fn longest_match(&self, tokens: &[u32], continued: Option<usize>) -> Option<Match> {
        let before = |position: &usize| Some(self.earlier[*position] as usize).filter(|&earlier| earlier > 0);
        let chain = std::iter::successors(before(&tokens.len()), before).take(MAX_CANDIDATES);
        let matches = continued.into_iter().chain(chain).map(|next| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(MAX_MATCH);
            Match { next, length: pairs.take_while(|(then, now)| then == now).count() }
        });
        matches.filter(|found| found.length >= MIN_MATCH).min_by_key(|found| MAX_MATCH - found.length)
    }
}

/// Which hit rate is that of a match of this length.
fn bucket(length: usize) -> usize {
    (length.min(MAX_MATCH).ilog2() - MIN_MATCH.ilog2()) as usize
}

/// Fibonacci hashing. A collision costs only a comparison.
fn hash(ngram: &[u32; MIN_MATCH]) -> usize {
    let mix = |hash: u64, &token: &u32| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (ngram.iter().fold(0, mix) >> (u64::BITS - HASH_BITS)) as usize
}

#[cfg(test)]
mod tests {
    use lanefuse::internal::Random;

    use super::*;

    fn text(length: usize, vocabulary: usize, seed: u64) -> Vec<u32> {
        let mut random = Random::new(seed);
        (0..length).map(|_| random.range(0..vocabulary) as u32).collect()
    }

    /// The passes and the wasted rows that it takes to write `tokens` from the end of their `prompt`.
    fn cost(tokens: &[u32], prompt: usize, min_chance: f32) -> (usize, usize) {
        let (mut index, mut length, mut passes, mut wasted) = (NgramIndex::new(&tokens[..prompt]), prompt, 0, 0);
        while length < tokens.len() {
            index.extend(&tokens[..length]);
            let guess = index.guess(&tokens[..length], 15.min(tokens.len() - length - 1), min_chance);
            let right = guess.iter().zip(&tokens[length..]).take_while(|(guess, token)| guess == token).count();
            (length, passes, wasted) = (length + right + 1, passes + 1, wasted + guess.len() - right);
        }
        (passes, wasted)
    }

    #[test]
    fn the_longest_match_wins_and_a_loop_goes_round() {
        let guess = |tokens: &[u32]| NgramIndex::new(tokens).guess(tokens, 5, 0.0);
        assert_eq!(guess(&[1, 2, 3, 4, 50, 51, 9, 2, 3, 4, 60, 1, 2, 3, 4]), [50, 51, 9, 2, 3]);
        assert_eq!(guess(&[1, 2, 3, 50, 1, 2, 3, 60, 1, 2, 3]), [60, 1, 2, 3, 60]);
        assert_eq!(guess(&[7; 4]), [7; 5]);
        for unmatched in [&[1][..], &[7; 3], &[1, 2, 3, 9, 2, 3]] {
            assert!(guess(unmatched).is_empty());
        }
    }

    #[test]
    fn a_passage_is_found_far_back_and_again_after_an_edit() {
        let mut tokens = text(200_000, 50_000, 1);
        tokens.extend_from_within(100..900);
        tokens[200_400] += 1;
        let (passes, wasted) = cost(&tokens, 200_000, 0.3);
        assert!(passes < 75 && wasted <= 15, "{passes} passes, {wasted} rows wasted");
    }

    #[test]
    fn guesses_stop_while_they_fail_and_come_back_when_they_would_not() {
        // A refrain, with another token after it each time.
        let (refrain, passage) = (text(4, 50_000, 1), text(400, 50_000, 2));
        let mut tokens = Vec::from_iter((0..100).flat_map(|verse| refrain.iter().copied().chain([verse])));
        let (_, wasted) = cost(&tokens, 1, 0.3);
        assert!(wasted < 20, "{wasted} rows wasted");
        // With few tokens to choose from, short matches abound and mean nothing.
        tokens.extend(text(2000, 6, 3));
        let (before, wasted) = cost(&tokens, 1, 0.3);
        assert!(wasted < tokens.len() / 20, "{wasted} rows wasted");
        tokens.extend(passage.repeat(2));
        assert!(cost(&tokens, 1, 0.3).0 < before + 400 + 60);
    }
}
