//! Continuous batching. Each step is one pass of the model, over the next token of every reply and a chunk of prompts.

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use lanefuse::Tensor;

use super::layout::Layout;
use super::logits::{check_finite, first_of_each_row, suppress};
use super::paged::{Feed, PagedModel};
use super::readout::run_and_read;
use super::sampler::draw_tokens;
use super::speculation::{Allowance, Speculation, Speculator};
use super::task::Task;
use super::{AdapterChoice, Event, Finish, Outcome, Request, RequestId, Timings};
use crate::model::Model;
use crate::text::Tokenizer;
use crate::{Error, Result};

/// What a scheduler is doing, and has done.
#[derive(Clone, Debug, Default)]
pub struct Load {
    /// One for each slot.
    pub slots: Vec<SlotUse>,
    /// The requests that wait for one.
    pub waiting: usize,
    /// The sum over the requests that have ended, in whichever way.
    pub totals: Timings,
    /// The passes of the model.
    pub passes: usize,
    /// The sum of the requests in each.
    pub requests_in_passes: usize,
    /// The longest sequence so far.
    pub longest: usize,
    /// The size of the conversations that wait in the host's memory.
    pub prompt_cache_bytes: usize,
    /// The most that has been taken of each device's, summed.
    pub peak_bytes: usize,
}

/// What a slot is doing.
#[derive(Clone, Copy, Debug)]
pub struct SlotUse {
    /// The tokens in its part of the cache.
    pub held: usize,
    /// Its request, and how many tokens that has generated.
    pub request: Option<(RequestId, usize)>,
}

/// One task's share of a pass.
pub(super) struct Work {
    pub task: usize,
    pub slot: usize,
    /// Which of the task's tokens go in.
    pub tokens: Range<usize>,
    /// Whether those are its last, so that a draw follows.
    pub draws: bool,
    /// Whether the draft model has pages for them.
    pub with_draft: bool,
    /// The most tokens that the draft model is to add to `draft_tokens`.
    pub max_draft_tokens: usize,
    pub draft_tokens: Vec<u32>,
}

impl Work {
    /// Its rows of logits.
    fn rows(&self) -> usize {
        usize::from(self.draws) + self.draft_tokens.len()
    }
}

/// Runs requests on a model, a [`step`](Self::step) at a time.
pub struct Scheduler<'a> {
    target: PagedModel<'a>,
    speculator: Speculator<'a>,
    tokenizer: &'a Tokenizer,
    layout: Layout,
    waiting: VecDeque<(RequestId, Request)>,
    /// The earliest first.
    tasks: Vec<Task<'a>>,
    /// The slots without a task, the longest unused first.
    idle: Vec<usize>,
    submitted: u64,
    history: Load,
}

impl<'a> Scheduler<'a> {
    /// Allocates the caches. Both models must have been built for `layout.context` positions.
    pub fn new(
        model: &'a Model,
        speculation: Option<Speculation<'a>>,
        tokenizer: &'a Tokenizer,
        layout: Layout,
    ) -> Result<Self> {
        if layout.slots == 0
            || layout.prompt_chunk == 0
            || layout.readout_rows == 0
            || !(1..=layout.capacity).contains(&layout.context)
        {
            return Err(Error::Setting(format!("{layout:?} leaves no room for a request")));
        }
        let speculator = Speculator::new(speculation.unwrap_or_default(), model, tokenizer.stop_tokens(), &layout)?;
        Ok(Self {
            target: PagedModel::new(model, &layout, speculator.max)?,
            speculator,
            tokenizer,
            layout,
            waiting: VecDeque::new(),
            tasks: Vec::new(),
            idle: (0..layout.slots).collect(),
            submitted: 0,
            history: Load::default(),
        })
    }

    /// Queues a request, or refuses it at once.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        request.check(self.layout.context, self.target.model.config().vocabulary)?;
        request.adapters.check(self.target.model.switchable_adapters())?;
        self.submitted += 1;
        self.waiting.push_back((RequestId(self.submitted), request));
        Ok(RequestId(self.submitted))
    }

    /// Drops a request, which has no more events. Returns what it took, if it had a slot.
    pub fn cancel(&mut self, id: RequestId) -> Option<Timings> {
        self.waiting.retain(|(waiting, _)| *waiting != id);
        let task = self.tasks.remove(self.tasks.iter().position(|task| task.id == id)?);
        self.idle.push(task.slot);
        // An embedded or scored text is seldom continued, and many of them would push conversations out of the host's cache.
        if !task.reader.reads_states() {
            self.target.allow_swap_out(task.slot);
        }
        self.speculator.leave(task.slot);
        self.history.totals.add(&task.timings);
        self.history.longest = self.history.longest.max(task.tokens.len());
        Some(task.timings)
    }

    /// Whether there is nothing to do.
    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.waiting.is_empty()
    }

    /// What it is doing, and has done.
    pub fn load(&self) -> Load {
        let request = |slot| self.tasks.iter().find(|task| task.slot == slot);
        let slots = (0..self.layout.slots).map(|slot| SlotUse {
            held: self.target.held(slot),
            request: request(slot).map(|task| (task.id, task.timings.predicted)),
        });
        Load {
            slots: slots.collect(),
            waiting: self.waiting.len(),
            prompt_cache_bytes: self.target.prompt_cache_bytes(),
            peak_bytes: self.target.model.peak_bytes(),
            ..self.history.clone()
        }
    }

    /// Moves the requests on, and returns what became of them.
    pub fn step(&mut self) -> Vec<(RequestId, Event)> {
        self.admit();
        let mut plan = self.plan();
        if let Err(error) = contained(|| self.speculator.draft(&mut plan, &self.tasks)) {
            tracing::warn!("going on without the draft model for one step: {error}");
        }
        let mut events = Vec::new();
        if !plan.is_empty() && self.pass(&plan, &mut events).is_err() {
            // Alone, only the requests that are at fault fail.
            for work in &plan {
                if let Err(error) = self.pass(std::slice::from_ref(work), &mut events) {
                    events.push((self.tasks[work.task].id, Event::Failed(error)));
                }
            }
        }
        for (id, _) in events.iter().filter(|(_, event)| !matches!(event, Event::Token(_))) {
            self.cancel(*id);
        }
        events
    }

    fn admit(&mut self) {
        while !self.idle.is_empty()
            && let Some((id, request)) = self.waiting.pop_front()
        {
            // A conversation goes on in its own slot. Anything else replaces what was unused for longest.
            let shared = self
                .idle
                .iter()
                .enumerate()
                .map(|(at, &slot)| (self.target.shared(slot, &request.prompt, &request.adapters), at));
            let own = shared.filter(|&(shared, at)| 2 * shared > self.target.held(self.idle[at])).max();
            let slot = self.idle.remove(own.map_or(0, |(_, at)| at));
            self.tasks.push(Task::new(id, slot, request, self.tokenizer, self.layout.context));
        }
    }

    /// Earlier tasks come first, for the prompt chunk and for pages, so the earliest always moves.
    fn plan(&mut self) -> Vec<Work> {
        let mut victims = self.idle.clone();
        victims.extend(self.tasks.iter().rev().map(|task| task.slot));
        let (mut plan, mut budget) = (Vec::new(), self.layout.prompt_chunk);
        let forgotten = if self.target.forgets_draft_tokens() { self.speculator.max } else { 0 };
        let tasks = self.tasks.len();
        let is_waiting = Vec::from_iter((0..self.tasks.len()).map(|index| self.waits_for_same_prompt(index)));
        for (index, task) in self.tasks.iter_mut().enumerate() {
            victims.pop();
            let (slot, length) = (task.slot, task.tokens.len());
            if task.phase_start.is_none() {
                if budget == 0 || is_waiting[index] {
                    continue;
                }
                // This is put off until now, when the prompts before it are in the cache.
                let reusable = task.reusable();
                // A draft model has no adapters.
                let drafted = self.speculator.cache().map(|paged| (paged, AdapterChoice::default()));
                for (paged, adapters) in std::iter::once((&mut self.target, task.adapters.clone())).chain(drafted) {
                    if let Err(error) = paged.adopt(slot, reusable, &adapters, &self.idle) {
                        tracing::warn!("reading a prompt again, since its cache could not be copied: {error}");
                    }
                }
                let cached = self.target.held(slot);
                (task.timings.cached, task.timings.prompt) = (cached, length - cached);
                task.phase_start = Some(Instant::now());
            }

            let held = self.target.held(slot);
            let is_decoding = length - held <= 1 + if task.timings.predicted > 0 { forgotten } else { 0 };
            let end = if is_decoding { length } else { self.target.next_stop(slot, length.min(held + budget)) };
            if end == held || !self.target.reserve(slot, end, &victims) {
                continue;
            }
            budget -= if is_decoding { 0 } else { end - held };
            let (tokens, draws) = (held..end, end == length);
            let mut work = Work {
                task: index,
                slot,
                tokens,
                draws,
                with_draft: false,
                max_draft_tokens: 0,
                draft_tokens: Vec::new(),
            };
            let is_replying = is_decoding && task.timings.predicted > 0;
            let allowance = Allowance { is_replying, tasks, victims: &victims, idle: &self.idle };
            self.speculator.plan(&mut work, task, &mut self.target, &allowance);
            plan.push(work);
        }
        plan
    }

    /// Whether a task that has not started should first let an earlier one read the same prompt into the cache.
    fn waits_for_same_prompt(&self, index: usize) -> bool {
        let task = &self.tasks[index];
        let shareable = task.tokens.len() - 1;
        let will_cache_it = |earlier: &Task| {
            let has_same_prompt = earlier.tokens == task.tokens && earlier.adapters == task.adapters;
            has_same_prompt && self.target.shared(earlier.slot, &task.tokens, &task.adapters) < shareable
        };
        task.phase_start.is_none()
            && task.reusable().len() == shareable
            && self.tasks[..index].iter().any(will_cache_it)
    }

    /// An error leaves the tasks as they were.
    fn pass(&mut self, plan: &[Work], events: &mut Vec<(RequestId, Event)>) -> Result<()> {
        let (logits, drawn) = contained(|| self.draw(plan)).inspect_err(|_| {
            plan.iter().for_each(|work| self.target.take_back(work.slot, work.tokens.start));
        })?;
        self.history.passes += 1;
        self.history.requests_in_passes += plan.len();
        let mut first_row = 0;
        for work in plan.iter().filter(|work| work.draws) {
            let (id, rows) = (self.tasks[work.task].id, first_row..first_row + work.rows());
            first_row = rows.end;
            let settled = contained(|| {
                let logits = logits.narrow(0, rows.start, rows.len())?;
                self.settle(work, &drawn[rows], &logits, events)
            });
            let task = &self.tasks[work.task];
            let outcome = |finish| {
                Event::Done(Outcome {
                    finish,
                    slot: work.slot,
                    timings: task.timings,
                    embedding: task.reader.embedding(),
                })
            };
            events.extend(settled.transpose().map(|end| (id, end.map_or_else(Event::Failed, outcome))));
            for paged in std::iter::once(&mut self.target).chain(self.speculator.cache()) {
                paged.take_back(work.slot, task.tokens.len() - 1);
            }
        }
        Ok(())
    }

    /// Runs the model, and draws on the device. The logits are still the model's own if some task reads them.
    fn draw(&mut self, plan: &[Work]) -> Result<(Tensor, Vec<u32>)> {
        for work in plan {
            // A recurrent state that a failed pass has changed went back to a snapshot.
            self.target.catch_up(work.slot, &self.tasks[work.task].tokens[..work.tokens.start])?;
        }
        let feed = |work: &Work| {
            let tokens = [&self.tasks[work.task].tokens[work.tokens.clone()], &work.draft_tokens].concat();
            Feed { slot: work.slot, tokens, draft_tokens: work.draft_tokens.len(), wanted: work.rows() }
        };
        let feeds = plan.iter().map(feed).collect();
        let logits = run_and_read(&mut self.target, feeds, plan, &mut self.tasks, self.layout.readout_rows)?;
        if logits.is_empty() {
            // Without this wait, a whole prompt would be queued before anyone could cancel it.
            logits.device().synchronize()?;
            return Ok((logits, Vec::new()));
        }
        let is_read = plan.iter().any(|work| work.draws && self.tasks[work.task].reads_logits());
        let scratch = if is_read { logits.to_dtype(logits.dtype())? } else { logits.clone() };
        let (probe, mut draws) = (first_of_each_row(&logits)?, Vec::new());
        for work in plan.iter().filter(|work| work.draws) {
            let task = &self.tasks[work.task];
            if task.timings.predicted == 0 {
                // NaN in the output head reaches only some logits, but the same ones at every position.
                check_finite(&logits.select(0, draws.len())?)?;
            }
            task.add_bias(&scratch.narrow(0, draws.len(), work.rows())?)?;
            draws.extend((0..work.rows()).map(|row| task.sampler.draw(&task.tokens, &work.draft_tokens[..row])));
        }
        suppress(&scratch, &self.tokenizer.suppressed)?;
        let drawn = draw_tokens(&scratch, &draws)?;
        check_finite(&probe)?;
        Ok((logits, drawn))
    }

    /// Adds a task's samples to its reply, up to the first that differs from its draft token.
    fn settle(
        &mut self,
        work: &Work,
        drawn: &[u32],
        logits: &Tensor,
        events: &mut Vec<(RequestId, Event)>,
    ) -> Result<Option<Finish>> {
        let task = &mut self.tasks[work.task];
        let echo = task.reader.take_echo(&task.tokens, self.tokenizer)?;
        events.extend(echo.into_iter().map(|token| (task.id, Event::Token(token))));
        if task.remaining() == 0 {
            task.clock();
            return Ok(Some(Finish::Limit));
        }
        task.timings.drafted += work.draft_tokens.len();
        for (row, &drawn) in drawn.iter().enumerate() {
            let (token, finish) = task.advance(drawn, &logits.select(0, row)?)?;
            let was_drafted = work.draft_tokens.get(row) == Some(&token.id);
            task.timings.accepted += usize::from(was_drafted);
            events.push((task.id, Event::Token(token)));
            if finish.is_some() || !was_drafted {
                self.speculator.learn(work, row);
                return Ok(finish);
            }
        }
        unreachable!("there is one more draw than there are draft_tokens")
    }
}

/// Turns a panic into an error, so that a fault which one request reaches does not end the others.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Error::Internal))
}
