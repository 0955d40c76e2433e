//! Steps the scheduler, and carries its events to the requests' connections.

use std::collections::HashMap;
use std::sync::PoisonError;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use lanefuse_engine::generate::{Event, Load, Request, RequestId, Scheduler};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::Server;

/// How often an idle server looks whether it should stop.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Job {
    pub request: Request,
    pub client: Client,
}

pub struct Client {
    /// A reply is no longer than the context, which bounds what a slow reader leaves here.
    pub events: UnboundedSender<Event>,
    pub place: OwnedSemaphorePermit,
}

impl Client {
    /// The place is given up first, so that a client's next request finds it free.
    fn finish(self, last: Event) {
        drop(self.place);
        self.events.send(last).ok();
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
    let mut clients = HashMap::<RequestId, Client>::new();
    while !should_stop() {
        let awaited = if scheduler.is_idle() { inbox.recv_timeout(PATIENCE).ok() } else { None };
        for Job { request, client } in awaited.into_iter().chain(inbox.try_iter()) {
            match scheduler.submit(request) {
                Ok(id) => drop(clients.insert(id, client)),
                Err(error) => client.finish(Event::Failed(error)),
            }
        }
        for (id, _) in clients.extract_if(|_, client| client.events.is_closed()) {
            scheduler.cancel(id);
            tracing::info!("request {}: its client has left", id.0);
        }
        let events = scheduler.step();
        server.publish(scheduler);
        for (id, event) in events {
            match &event {
                Event::Token(_) => {
                    // A client that has left is noticed before the next step.
                    clients[&id].events.send(event).ok();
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
            clients.remove(&id).expect("a request ends once").finish(event);
        }
    }
}
