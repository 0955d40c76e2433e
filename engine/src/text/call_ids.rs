//! Mistral's templates reject a call whose id is not nine letters or digits, which few clients' and datasets' ids are.

use std::collections::VecDeque;

use super::{Conversation, Role};

const LENGTH: usize = 9;

/// `conversation` with its calls numbered in nine digits, unless every id has that form already. A result gets the number of
/// the call that has its id, or else of the first call without a result. Later turns do not change earlier numbers.
pub(super) fn with_numbered_calls(conversation: &Conversation) -> Option<Conversation> {
    let fits = |id: &Option<String>| {
        id.as_ref().is_some_and(|id| id.len() == LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()))
    };
    if conversation.messages.iter().all(|message| {
        message.tool_calls.iter().all(|call| fits(&call.id))
            && (message.role != Role::Tool || fits(&message.tool_call_id))
    }) {
        return None;
    }
    let (mut numbered, mut numbers) = (conversation.clone(), 1..);
    let mut next_id = || numbers.next().map(|number: u32| format!("{number:0LENGTH$}"));
    // The latest calls that have no result yet, with their old and their new ids.
    let mut open = VecDeque::new();
    for message in &mut numbered.messages {
        if message.role == Role::Tool {
            let at = open.iter().position(|(old, _)| *old == message.tool_call_id).unwrap_or(0);
            message.tool_call_id = open.remove(at).map_or_else(&mut next_id, |(_, new)| new);
        } else if !message.tool_calls.is_empty() {
            open.clear();
            for call in &mut message.tool_calls {
                let old = std::mem::replace(&mut call.id, next_id());
                open.push_back((old, call.id.clone()));
            }
        }
    }
    Some(numbered)
}
