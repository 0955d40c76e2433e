//! Conversations that had to leave the device, kept in the host's memory within a limit.

use std::collections::VecDeque;
use std::sync::Arc;

use super::AdapterChoice;
use super::state_checkpoints::StateCheckpoints;
use crate::model::Saved;

pub struct Conversation {
    pub tokens: Vec<u32>,
    pub adapters: AdapterChoice,
    pub pages: Saved,
    pub checkpoints: StateCheckpoints,
}

impl Conversation {
    fn bytes(&self) -> usize {
        size_of_val(&self.tokens[..]) + self.pages.bytes() + self.checkpoints.bytes()
    }
}

pub struct HostPromptCache {
    pub limit: usize,
    /// The longest unused first.
    conversations: VecDeque<Arc<Conversation>>,
}

/// How many tokens both start with.
pub fn common_start(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl HostPromptCache {
    pub fn new(limit: usize) -> Self {
        Self { limit, conversations: VecDeque::new() }
    }

    pub fn bytes(&self) -> usize {
        self.conversations.iter().map(|conversation| conversation.bytes()).sum()
    }

    /// Drops the oldest until `bytes` more would fit.
    pub fn make_room(&mut self, bytes: usize) {
        while self.bytes() + bytes > self.limit && self.conversations.pop_front().is_some() {}
    }

    pub fn add(&mut self, conversation: Conversation) {
        let Conversation { tokens, adapters, .. } = &conversation;
        self.conversations.retain(|earlier| earlier.adapters != *adapters || !tokens.starts_with(&earlier.tokens));
        self.conversations.push_back(Arc::new(conversation));
        self.make_room(0);
    }

    /// The conversation with these `adapters` that gives the most of `tokens`, if that is more than `known`, and how many.
    /// It leaves, unless `tokens` share only the lesser part of it.
    pub fn find(
        &mut self,
        tokens: &[u32],
        adapters: &AdapterChoice,
        known: usize,
    ) -> Option<(Arc<Conversation>, usize)> {
        let reach = |conversation: &Arc<Conversation>| {
            let shared =
                if conversation.adapters == *adapters { common_start(&conversation.tokens, tokens) } else { 0 };
            conversation.checkpoints.reach(shared)
        };
        let (length, at) = self.conversations.iter().map(reach).zip(0..).max().filter(|&(length, _)| length > known)?;
        let conversation = self.conversations.remove(at)?;
        if 2 * length <= conversation.tokens.len() {
            self.conversations.push_back(conversation.clone());
        }
        Some((conversation, length))
    }
}
