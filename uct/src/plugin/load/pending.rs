//! The tokens of an iface's pending operations, of which several may share one.

use std::{collections::BTreeMap, iter, mem::take};

use crate::Token;

/// The engine's tokens count in fours, so a thousand operations of each kind fit.
const SLOTS: usize = 4096;

/// A token and its number of operations. A slot with none is free.
type Slot = (u64, usize);

/// A token takes the one slot that its low bits name, or else goes to the map.
pub(super) struct Pending {
    slots: Box<[Slot; SLOTS]>,
    overflow: BTreeMap<u64, usize>,
}

impl Pending {
    pub(super) fn new() -> Self {
        // By way of a `Vec`, it is never on the stack.
        let slots = vec![(0, 0); SLOTS].try_into().expect("it has that length");
        Self { slots, overflow: BTreeMap::new() }
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, Token(token): Token) {
        match &mut self.slots[token as usize % SLOTS] {
            slot @ (_, 0) => *slot = (token, 1),
            _ => self.insert_again(token),
        }
    }

    #[inline(never)]
    fn insert_again(&mut self, token: u64) {
        match &mut self.slots[token as usize % SLOTS] {
            (held, count) if *held == token => *count += 1,
            _ => *self.overflow.entry(token).or_default() += 1,
        }
    }

    /// [`Self::remove`], if the token is in its slot.
    #[inline(always)]
    pub(super) fn remove_quickly(&mut self, Token(token): Token) -> bool {
        match &mut self.slots[token as usize % SLOTS] {
            (held, count @ 1..) if *held == token => *count -= 1,
            _ => return false,
        }
        true
    }

    /// Says whether it was pending.
    pub(super) fn remove(&mut self, Token(token): Token) -> bool {
        if self.remove_quickly(Token(token)) {
            return true;
        }
        let count = self.overflow.remove(&token);
        self.overflow.extend(count.filter(|&count| count > 1).map(|count| (token, count - 1)));
        count.is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.overflow.is_empty() && self.slots.iter().all(|slot| slot.1 == 0)
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Token> {
        (self.slots.iter_mut().map(take))
            .chain(take(&mut self.overflow))
            .flat_map(|(token, count)| iter::repeat_n(Token(token), count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_counts_repeated_and_colliding_tokens() {
        let mut pending = Pending::new();
        let tokens = [0, 0, 1 << 40, 1 << 40, 2 << 40, u64::MAX].map(Token);
        tokens.into_iter().for_each(|token| pending.insert(token));
        assert!(tokens[..3].iter().all(|&token| pending.remove(token)));
        assert!(!pending.remove(Token(0)) && !pending.remove(Token(5)));
        pending.insert(tokens[4]);
        let mut left = Vec::from_iter(pending.drain().map(|token| token.0));
        left.sort_unstable();
        assert_eq!(left, [1 << 40, 2 << 40, 2 << 40, u64::MAX]);
        assert!(pending.is_empty());
    }
}
