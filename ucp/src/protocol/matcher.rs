//! Pairs receives with messages: each message with the earliest receive that matches it, and each
//! receive with the earliest such message.
//!
//! Receives are hashed by pattern, so a message costs one look-up per distinct mask, however many
//! are posted. Messages are hashed by tag, so only a receive with a wildcard has to search.

use std::{
    collections::hash_map::Entry,
    hash::{Hash, Hasher},
};

use foldhash::HashMap;
use slab::Slab;

use crate::PeerId;

pub(crate) type PostedId = u32;
const END: u32 = u32::MAX;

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

    #[inline(always)]
    pub(super) fn matches(&self, tag: u64, peer: PeerId) -> bool {
        tag & self.mask == self.tag && self.peer.is_none_or(|named| named == peer)
    }
}

impl Hash for Pattern {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.tag);
        state.write_u64(self.mask ^ self.peer.map_or(0, |peer| peer.0));
    }
}

/// A node's neighbours in a circular list that lies in a slab. The list itself is the node [`END`],
/// so its `next` is its first member.
#[derive(Clone, Copy)]
struct Links {
    next: u32,
    previous: u32,
}

impl Default for Links {
    fn default() -> Self {
        Self { next: END, previous: END }
    }
}

/// A value that is in `N` lists.
struct Node<T, const N: usize> {
    value: T,
    links: [Links; N],
}

type Nodes<T, const N: usize> = Slab<Node<T, N>>;

impl Links {
    /// The links of a member of this list, which is the members' `which`th.
    #[inline]
    fn of<'a, T, const N: usize>(
        &'a mut self,
        nodes: &'a mut Nodes<T, N>,
        which: usize,
        at: u32,
    ) -> &'a mut Self {
        if at == END { self } else { &mut nodes[at as usize].links[which] }
    }

    #[inline]
    fn insert<T, const N: usize>(
        &mut self,
        nodes: &mut Nodes<T, N>,
        which: usize,
        node: u32,
        in_front: bool,
    ) {
        let (previous, next) = if in_front { (END, self.next) } else { (self.previous, END) };
        *self.of(nodes, which, node) = Self { next, previous };
        self.of(nodes, which, previous).next = node;
        self.of(nodes, which, next).previous = node;
    }

    #[inline]
    fn remove<T, const N: usize>(&mut self, nodes: &mut Nodes<T, N>, which: usize, node: u32) {
        let Self { next, previous } = *self.of(nodes, which, node);
        self.of(nodes, which, previous).next = next;
        self.of(nodes, which, next).previous = previous;
    }
}

/// Takes a node out of the list that a map has for `key`, and the list out of the map if empty.
#[inline]
fn unlink<K: Hash + Eq, T, const N: usize>(
    lists: &mut HashMap<K, Links>,
    key: K,
    (nodes, which, node): (&mut Nodes<T, N>, usize, u32),
) {
    if let Entry::Occupied(mut list) = lists.entry(key) {
        list.get_mut().remove(nodes, which, node);
        if list.get().next == END {
            list.remove();
        }
    }
}

struct Receive<R> {
    pattern: Pattern,
    turn: u64,
    receive: R,
}

struct Kept<M> {
    tag: u64,
    peer: PeerId,
    message: M,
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
    turns: u64,
    messages: Nodes<Kept<M>, 2>,
    by_age: Links,
    by_tag: HashMap<u64, Links>,
}

impl<R, M> Default for Matcher<R, M> {
    fn default() -> Self {
        let (receives, by_pattern, families, messages, by_age, by_tag) = Default::default();
        Self { lone: None, receives, by_pattern, families, turns: 0, messages, by_age, by_tag }
    }
}

impl<R, M> Matcher<R, M> {
    #[inline]
    fn family(&self, pattern: &Pattern) -> Option<usize> {
        let kin = (pattern.mask, pattern.peer.is_some());
        self.families.iter().position(|family| (family.mask, family.names_peer) == kin)
    }

    /// Posts a receive that no kept message matches.
    #[inline(always)]
    pub(super) fn post(&mut self, pattern: Pattern, receive: R) -> PostedId {
        if !self.has_no_receives() {
            return self.post_hashed(pattern, receive);
        }
        self.lone = Some((pattern, receive));
        END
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

    fn post_hashed(&mut self, pattern: Pattern, receive: R) -> PostedId {
        match self.family(&pattern) {
            Some(family) => self.families[family].members += 1,
            None => self.families.push(Family {
                mask: pattern.mask,
                names_peer: pattern.peer.is_some(),
                members: 1,
            }),
        }
        self.turns += 1;
        let value = Receive { pattern, turn: self.turns, receive };
        let id = self.receives.insert(Node { value, links: Default::default() }) as u32;
        self.by_pattern.entry(pattern).or_default().insert(&mut self.receives, 0, id, false);
        id
    }

    #[inline(always)]
    pub(super) fn take_receive(&mut self, tag: u64, peer: PeerId) -> Option<R> {
        match self.lone.take_if(|(pattern, _)| pattern.matches(tag, peer)) {
            Some((_, receive)) => Some(receive),
            None => self.take_hashed(tag, peer),
        }
    }

    fn take_hashed(&mut self, tag: u64, peer: PeerId) -> Option<R> {
        let earliest = self.families.iter().filter_map(|family| {
            let pattern = Pattern {
                peer: family.names_peer.then_some(peer),
                ..Pattern::new(tag, family.mask)
            };
            self.by_pattern.get(&pattern).map(|list| list.next)
        });
        let id = earliest.min_by_key(|&id| self.receives[id as usize].value.turn)?;
        Some(self.withdraw(id))
    }

    #[inline]
    pub(super) fn withdraw(&mut self, id: PostedId) -> R {
        if let Some((_, receive)) = self.lone.take_if(|_| id == END) {
            return receive;
        }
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
        let naming = self.receives.iter().filter(|(_, node)| node.value.pattern.peer == Some(peer));
        let lone = self.lone.iter().filter(|(pattern, _)| pattern.peer == Some(peer)).map(|_| END);
        let ids: Vec<_> = lone.chain(naming.map(|(id, _)| id as u32)).collect();
        ids.into_iter().map(|id| self.withdraw(id)).collect()
    }

    /// Keeps a message that no posted receive matches, as the newest or else as the oldest.
    pub(super) fn keep(&mut self, tag: u64, peer: PeerId, message: M, oldest: bool) {
        let node = Node { value: Kept { tag, peer, message }, links: Default::default() };
        let id = self.messages.insert(node) as u32;
        self.by_age.insert(&mut self.messages, BY_AGE, id, oldest);
        self.by_tag.entry(tag).or_default().insert(&mut self.messages, BY_TAG, id, oldest);
    }

    fn find_message(&self, pattern: &Pattern) -> Option<u32> {
        let (mut at, which) = match pattern.mask {
            u64::MAX => (self.by_tag.get(&pattern.tag)?.next, BY_TAG),
            _ => (self.by_age.next, BY_AGE),
        };
        while let Some(node) = self.messages.get(at as usize) {
            if pattern.matches(node.value.tag, node.value.peer) {
                return Some(at);
            }
            at = node.links[which].next;
        }
        None
    }

    pub(super) fn peek_message(&self, pattern: &Pattern) -> Option<&M> {
        self.find_message(pattern).map(|id| &self.messages[id as usize].value.message)
    }

    #[inline(always)]
    pub(super) fn take_message(&mut self, pattern: &Pattern) -> Option<M> {
        if self.messages.is_empty() {
            return None;
        }
        self.find_message(pattern).map(|id| self.remove_message(id))
    }

    pub(super) fn extract_messages(&mut self, which: impl Fn(&M) -> bool) -> Vec<M> {
        let chosen = self.messages.iter().filter(|(_, node)| which(&node.value.message));
        let ids: Vec<_> = chosen.map(|(id, _)| id as u32).collect();
        ids.into_iter().map(|id| self.remove_message(id)).collect()
    }

    fn remove_message(&mut self, id: u32) -> M {
        let tag = self.messages[id as usize].value.tag;
        self.by_age.remove(&mut self.messages, BY_AGE, id);
        unlink(&mut self.by_tag, tag, (&mut self.messages, BY_TAG, id));
        self.messages.remove(id as usize).value.message
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Debug, Clone)]
    enum Step {
        Post(Pattern),
        Arrive(u64, PeerId),
        Withdraw(prop::sample::Index),
    }

    fn step() -> impl Strategy<Value = Step> {
        let (tag, peer) = (0..4u64, (1..3u64).prop_map(PeerId));
        let mask = prop::sample::select(vec![0, 1, 2, u64::MAX]);
        prop_oneof![
            4 => (tag.clone(), mask, prop::option::of(peer.clone()))
                .prop_map(|(tag, mask, peer)| Step::Post(Pattern { peer, ..Pattern::new(tag, mask) })),
            4 => (tag, peer).prop_map(|(tag, peer)| Step::Arrive(tag, peer)),
            1 => any::<prop::sample::Index>().prop_map(Step::Withdraw),
        ]
    }

    proptest! {
        #[test]
        fn it_pairs_like_two_plain_lists(steps in prop::collection::vec(step(), 0..200)) {
            let mut matcher = Matcher::default();
            let mut receives: Vec<(Pattern, usize, PostedId)> = Vec::new();
            let mut messages: Vec<(u64, PeerId, usize)> = Vec::new();
            for (serial, step) in steps.into_iter().enumerate() {
                match step {
                    Step::Post(pattern) => {
                        let at = messages.iter().position(|&(tag, peer, _)| pattern.matches(tag, peer));
                        prop_assert_eq!(matcher.take_message(&pattern), at.map(|at| messages.remove(at).2));
                        if at.is_none() {
                            receives.push((pattern, serial, matcher.post(pattern, serial)));
                        }
                    }
                    Step::Arrive(tag, peer) => {
                        let at = receives.iter().position(|(pattern, ..)| pattern.matches(tag, peer));
                        prop_assert_eq!(matcher.take_receive(tag, peer), at.map(|at| receives.remove(at).1));
                        if at.is_none() {
                            matcher.keep(tag, peer, serial, false);
                            messages.push((tag, peer, serial));
                        }
                    }
                    Step::Withdraw(_) if receives.is_empty() => {}
                    Step::Withdraw(index) => {
                        let (_, serial, id) = receives.remove(index.index(receives.len()));
                        prop_assert_eq!(matcher.withdraw(id), serial);
                    }
                }
            }
        }
    }
}
