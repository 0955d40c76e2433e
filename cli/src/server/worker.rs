//! Steps the scheduler, and carries its events to the requests' connections.

use std::cell::RefCell;
use std::collections::HashMap;
use std::iter::Enumerate;
use std::rc::Rc;
use std::sync::PoisonError;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use lanefuse_engine::generate::{Event, Load, Request, RequestId, Scheduler};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::Server;

/// How often an idle server looks whether it should stop.
const PATIENCE: Duration = Duration::from_millis(100);

/// The scheduler's requests for one of a client's. Each is made when its turn comes.
pub type Requests = Box<dyn ExactSizeIterator<Item = Request> + Send>;

/// A client's request.
pub struct Job {
    pub requests: Enumerate<Requests>,
    /// Each event has the index of its request. What a slow reader leaves here is bounded by the context for one
    /// reply, and by the limits that a route sets on the total for several replies or embeddings.
    pub events: UnboundedSender<(usize, Event)>,
    pub _place: OwnedSemaphorePermit,
}

/// The job of each request that the scheduler has, and its index there. A job ends with the last of these.
type Running = HashMap<RequestId, (Rc<RefCell<Job>>, usize)>;

/// Gives the scheduler up to `count` more of a job's requests.
fn submit(job: Rc<RefCell<Job>>, count: usize, scheduler: &mut Scheduler, running: &mut Running) {
    let Job { requests, events, .. } = &mut *job.borrow_mut();
    for (index, request) in requests.take(count) {
        match scheduler.submit(request) {
            Ok(id) => drop(running.insert(id, (job.clone(), index))),
            Err(error) => drop(events.send((index, Event::Failed(error)))),
        }
    }
}

impl Server {
    pub fn publish(&self, scheduler: &Scheduler) {
        *self.load.lock().unwrap_or_else(PoisonError::into_inner) = scheduler.load();
    }

    pub(super) fn load(&self) -> Load {
        self.load.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

pub fn work(scheduler: &mut Scheduler, server: &Server, inbox: &Receiver<Job>, should_stop: impl Fn() -> bool) {
    let mut running = Running::new();
    while !should_stop() {
        let awaited = if scheduler.is_idle() { inbox.recv_timeout(PATIENCE).ok() } else { None };
        for job in awaited.into_iter().chain(inbox.try_iter()) {
            // No more than the slots can run, so that later clients do not wait for all of a long list.
            submit(Rc::new(job.into()), server.budget.slots, scheduler, &mut running);
        }
        for (id, _) in running.extract_if(|_, (job, _)| job.borrow().events.is_closed()) {
            scheduler.cancel(id);
            tracing::info!("request {}: its client has left", id.0);
        }
        let events = scheduler.step();
        server.publish(scheduler);
        for (id, event) in events {
            match &event {
                Event::Token(_) => {
                    // A client that has left is noticed before the next step.
                    let (job, index) = &running[&id];
                    job.borrow().events.send((*index, event)).ok();
                    continue;
                }
                Event::Failed(error) => tracing::error!("request {}: {error}", id.0),
                Event::Done(outcome) => tracing::info!(
                    "request {}: {} cached, {} of prompt at {:.1} tokens/s, {} of reply at {:.1} tokens/s",
                    id.0,
                    outcome.timings.cached,
                    outcome.timings.prompt,
                    outcome.timings.prompt_rate(),
                    outcome.timings.predicted,
                    outcome.timings.predicted_rate()
                ),
            }
            let (job, index) = running.remove(&id).expect("a request ends once");
            let events = job.borrow().events.clone();
            // A job that has ended gives up its place first, so that its client's next request finds that free.
            submit(job, 1, scheduler, &mut running);
            events.send((index, event)).ok();
        }
    }
}
