//! Pairs receives with messages: each message with the earliest receive that matches it, and each
//! receive with the earliest such message.
//!
//! Receives are hashed by pattern, so a message costs one look-up per distinct mask, however many
//! are posted. Messages are hashed by tag, so only a receive with a wildcard or a peer has to
//! search, and one whose search is long gets an [`index`].

mod index;
mod lists;

use std::{
    fmt,
    hash::{Hash, Hasher},
    iter::successors,
};

use foldhash::HashMap;

use self::{
    index::{Entry, Indexes, Kind},
    lists::{END, Links, Node, Nodes, unlink},
};
use crate::{
    PeerId,
    base::{PostedId, StepCounter},
};

/// How many messages a receive passes over before it last_sequence to an index.
const SHORT_SEARCH: usize = 32;

/// Which messages a receive takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pattern {
    /// It has no bits outside the mask.
    tag: u64,
    mask: u64,
    pub peer: Option<PeerId>,
}

impl Pattern {
    #[inline]
    pub(crate) fn new(tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask, peer: None }
    }

    #[inline]
    pub(crate) fn exact(tag: u64) -> Self {
        Self::new(tag, u64::MAX)
    }

    fn any_from(peer: PeerId) -> Self {
        Self { peer: Some(peer), ..Self::new(0, 0) }
    }

    #[inline]
    fn kind(&self) -> Kind {
        (self.mask, self.peer.is_some())
    }

    #[inline(always)]
    pub(super) fn matches(&self, tag: u64, peer: PeerId) -> bool {
        tag & self.mask == self.tag && self.peer.is_none_or(|named| named == peer)
    }
}

/// The tags that it takes.
impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mask {
            0 => f.write_str("any tag"),
            u64::MAX => write!(f, "tag {}", self.tag),
            mask => write!(f, "tag {:#x} under the mask {mask:#x}", self.tag),
        }
    }
}

impl Hash for Pattern {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.tag);
        state.write_u64(self.mask ^ self.peer.map_or(0, |peer| peer.0));
    }
}

struct Receive<R> {
    pattern: Pattern,
    sequence: i64,
    receive: R,
}

impl<R> Receive<R> {
    /// Only those that name a peer are ever searched for.
    fn entry(&self, id: u32) -> Option<Entry> {
        Some(Entry { tag: 0, peer: self.pattern.peer?, sequence: self.sequence, id })
    }
}

struct Kept<M> {
    tag: u64,
    peer: PeerId,
    sequence: i64,
    message: M,
}

impl<M> Kept<M> {
    fn entry(&self, id: u32) -> Entry {
        Entry { tag: self.tag, peer: self.peer, sequence: self.sequence, id }
    }
}

/// The posted receives that have one mask, and all or none of which name a peer.
struct Family {
    mask: u64,
    names_peer: bool,
    members: usize,
}

/// The two lists that each kept message is in.
const BY_AGE: usize = 0;
const BY_TAG: usize = 1;

pub(super) struct Matcher<R, M> {
    /// One that was posted when there was no other is not hashed, and is the earliest. Its id is [`END`].
    pub lone: Option<(Pattern, R)>,
    receives: Nodes<Receive<R>, 1>,
    by_pattern: HashMap<Pattern, Links>,
    families: Vec<Family>,
    receive_indexes: Indexes,
    last_sequence: i64,
    messages: Nodes<Kept<M>, 2>,
    by_age: Links,
    by_tag: HashMap<u64, Links>,
    message_indexes: Indexes,
    steps: StepCounter,
}

impl<R, M> Default for Matcher<R, M> {
    fn default() -> Self {
        let (receives, by_pattern, families, messages, by_age, by_tag) = Default::default();
        let (receive_indexes, message_indexes, steps) = Default::default();
        Self {
            lone: None,
            receives,
            by_pattern,
            families,
            receive_indexes,
            last_sequence: 0,
            messages,
            by_age,
            by_tag,
            message_indexes,
            steps,
        }
    }
}

impl<R, M> Matcher<R, M> {
    #[inline]
    fn family(&self, pattern: &Pattern) -> Option<usize> {
        self.families.iter().position(|family| (family.mask, family.names_peer) == pattern.kind())
    }

    /// Posts a receive that no kept message matches.
    #[inline(always)]
    pub(super) fn post(&mut self, pattern: Pattern, receive: R) -> PostedId {
        if !self.has_no_receives() {
            self.last_sequence += 1;
            return self.post_hashed(pattern, receive, self.last_sequence);
        }
        self.lone = Some((pattern, receive));
        END
    }

    /// Posts a receive again, before all that were posted once. `rank` orders it among its like.
    /// The lone receive, if there was one, gets a new id too.
    pub(super) fn post_again(
        &mut self,
        (pattern, receive): (Pattern, R),
        rank: i64,
    ) -> (PostedId, Option<PostedId>) {
        let lone = self.lone.take().map(|(pattern, lone)| self.post_hashed(pattern, lone, 0));
        (self.post_hashed(pattern, receive, i64::MIN / 2 + rank), lone)
    }

    pub(super) fn receive(&self, id: PostedId) -> &R {
        match &self.lone {
            Some((_, receive)) if id == END => receive,
            _ => &self.receives[id as usize].value.receive,
        }
    }

    pub(super) fn pattern(&self, id: PostedId) -> Pattern {
        match &self.lone {
            Some((pattern, _)) if id == END => *pattern,
            _ => self.receives[id as usize].value.pattern,
        }
    }

    /// How many messages are kept, and the oldest of them.
    pub(super) fn kept(&self) -> Option<(usize, &M)> {
        let oldest = self.messages.get(self.by_age.next as usize)?;
        Some((self.messages.len(), &oldest.value.message))
    }

    #[inline(always)]
    pub(super) fn has_no_receives(&self) -> bool {
        self.lone.is_none() && self.receives.is_empty()
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.has_no_receives() && self.messages.is_empty()
    }

    /// No message that is kept matches a posted receive, so those do not matter here.
    #[inline(always)]
    pub(super) fn has_only_lone(&self) -> bool {
        self.lone.is_some() && self.receives.is_empty()
    }

    fn post_hashed(&mut self, pattern: Pattern, receive: R, sequence: i64) -> PostedId {
        match self.family(&pattern) {
            Some(family) => self.families[family].members += 1,
            None => self.families.push(Family {
                mask: pattern.mask,
                names_peer: pattern.peer.is_some(),
                members: 1,
            }),
        }
        let value = Receive { pattern, sequence, receive };
        let id = self.receives.insert(Node { value, links: Default::default() }) as u32;
        self.by_pattern
            .entry(pattern)
            .or_default()
            .insert(&mut self.receives, 0, id, |it| it.sequence);
        self.receive_indexes.toggle(|| self.receives[id as usize].value.entry(id));
        id
    }

    #[inline(always)]
    pub(super) fn take_receive(&mut self, tag: u64, peer: PeerId) -> Option<(Pattern, R)> {
        match self.lone.take_if(|(pattern, _)| pattern.matches(tag, peer)) {
            None => self.take_hashed(tag, peer),
            lone => lone,
        }
    }

    fn take_hashed(&mut self, tag: u64, peer: PeerId) -> Option<(Pattern, R)> {
        let earliest = self.families.iter().filter_map(|family| {
            let pattern = Pattern {
                peer: family.names_peer.then_some(peer),
                ..Pattern::new(tag, family.mask)
            };
            self.by_pattern.get(&pattern).map(|list| list.next)
        });
        let id = earliest.min_by_key(|&id| self.receives[id as usize].value.sequence)?;
        Some((self.receives[id as usize].value.pattern, self.withdraw(id)))
    }

    #[inline]
    pub(super) fn withdraw(&mut self, id: PostedId) -> R {
        if let Some((_, receive)) = self.lone.take_if(|_| id == END) {
            return receive;
        }
        self.receive_indexes.toggle(|| self.receives[id as usize].value.entry(id));
        let pattern = self.receives[id as usize].value.pattern;
        unlink(&mut self.by_pattern, pattern, (&mut self.receives, 0, id));
        if let Some(family) = self.family(&pattern) {
            self.families[family].members -= 1;
            if self.families[family].members == 0 {
                self.families.swap_remove(family);
            }
        }
        self.receives.remove(id as usize).value.receive
    }

    pub(super) fn withdraw_naming(&mut self, peer: PeerId) -> Vec<R> {
        let lone = self.lone.iter().filter(|(pattern, _)| pattern.peer == Some(peer));
        let mut ids: Vec<_> = lone.map(|_| END).collect();
        if self.families.iter().any(|family| family.names_peer) {
            let all = self.receives.iter().inspect(|_| self.steps.step());
            let all = all.filter_map(|(id, node)| node.value.entry(id as u32));
            ids.extend(self.receive_indexes.search(&Pattern::any_from(peer), all));
        }
        ids.into_iter().map(|id| self.withdraw(id)).collect()
    }

    /// Keeps a message that no posted receive matches. `sequence` counts the messages as they came.
    pub(super) fn keep(&mut self, tag: u64, peer: PeerId, message: M, sequence: i64) {
        let node = Node { value: Kept { tag, peer, sequence, message }, links: Default::default() };
        let id = self.messages.insert(node) as u32;
        self.by_age.insert(&mut self.messages, BY_AGE, id, |it| it.sequence);
        self.by_tag
            .entry(tag)
            .or_default()
            .insert(&mut self.messages, BY_TAG, id, |it| it.sequence);
        self.message_indexes.toggle(|| Some(self.messages[id as usize].value.entry(id)));
    }

    pub(super) fn find_message(&mut self, pattern: &Pattern) -> Option<u32> {
        let (mut at, which) = match pattern.mask {
            u64::MAX => (self.by_tag.get(&pattern.tag)?.next, BY_TAG),
            _ => (self.by_age.next, BY_AGE),
        };
        let mut passed = 0;
        while let Some(node) = self.messages.get(at as usize) {
            self.steps.step();
            if pattern.matches(node.value.tag, node.value.peer) {
                return Some(at);
            }
            (at, passed) = (node.links[which].next, passed + 1);
            if passed == SHORT_SEARCH && self.message_indexes.have_room_for(pattern) {
                return self.search_messages(pattern).next();
            }
        }
        None
    }

    #[cold]
    fn search_messages(&mut self, pattern: &Pattern) -> impl Iterator<Item = u32> {
        // The slab itself is as long as the longest backlog that there ever was.
        let node = |id: u32| Some((id, self.messages.get(id as usize)?));
        let by_age = successors(node(self.by_age.next), move |(_, it)| node(it.links[BY_AGE].next));
        let all = by_age.inspect(|_| self.steps.step()).map(|(id, node)| node.value.entry(id));
        self.message_indexes.search(pattern, all)
    }

    /// The messages that are kept, in no order.
    pub(super) fn messages_mut(&mut self) -> impl Iterator<Item = &mut M> {
        self.messages.iter_mut().map(|(_, node)| &mut node.value.message)
    }

    pub(super) fn message(&self, id: u32) -> &M {
        &self.messages[id as usize].value.message
    }

    #[inline(always)]
    pub(super) fn take_message(&mut self, pattern: &Pattern) -> Option<M> {
        if self.messages.is_empty() {
            return None;
        }
        self.find_message(pattern).map(|id| self.remove_message(id))
    }

    pub(super) fn extract_messages(
        &mut self,
        from: PeerId,
        mut which: impl FnMut(&mut M) -> bool,
    ) -> Vec<M> {
        if self.messages.is_empty() {
            return Vec::new();
        }
        let mut ids: Vec<_> = self.search_messages(&Pattern::any_from(from)).collect();
        ids.retain(|&id| which(&mut self.messages[id as usize].value.message));
        ids.into_iter().map(|id| self.remove_message(id)).collect()
    }

    pub(super) fn remove_message(&mut self, id: u32) -> M {
        self.message_indexes.toggle(|| Some(self.messages[id as usize].value.entry(id)));
        let tag = self.messages[id as usize].value.tag;
        self.by_age.remove(&mut self.messages, BY_AGE, id);
        unlink(&mut self.by_tag, tag, (&mut self.messages, BY_TAG, id));
        self.messages.remove(id as usize).value.message
    }
}

#[cfg(test)]
mod tests;
