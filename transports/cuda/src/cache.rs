//! Driver resources that must exist only once, and only while somebody uses them.

use std::{collections::HashMap, hash::Hash, ops::Deref, sync::Arc};

use parking_lot::Mutex;

/// Opening and closing one key exclude each other, so the driver never sees a second open before
/// the first one's close. Both may block, and hold up no other key.
pub(crate) struct Cache<K, V>(Arc<Slots<K, V>>);

type Slots<K, V> = Mutex<HashMap<K, Arc<Slot<V>>>>;
type Slot<V> = Mutex<Option<Arc<V>>>;

/// Keeps a value open.
pub(crate) struct Lease<K: Hash + Eq, V> {
    // Dropped first, so that the last claim finds itself alone with the value.
    value: Arc<V>,
    _claim: Claim<K, V>,
}

struct Claim<K: Hash + Eq, V> {
    slots: Arc<Slots<K, V>>,
    key: K,
    slot: Option<Arc<Slot<V>>>,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Hash + Eq + Clone, V> Cache<K, V> {
    /// Shares the value of `key`, opening it if nobody holds it. A failure is not remembered.
    pub(crate) fn lease<E>(
        &self,
        key: K,
        open: impl FnOnce() -> Result<V, E>,
    ) -> Result<Lease<K, V>, E> {
        let mut claim = Claim { slots: self.0.clone(), key: key.clone(), slot: None };
        let slot = claim.slot.insert(self.0.lock().entry(key).or_default().clone());
        let mut held = slot.lock();
        let value = match &*held {
            Some(value) => value.clone(),
            None => held.insert(Arc::new(open()?)).clone(),
        };
        drop(held);
        Ok(Lease { value, _claim: claim })
    }
}

impl<K: Hash + Eq, V> Deref for Lease<K, V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.value
    }
}

impl<K: Hash + Eq, V> Drop for Claim<K, V> {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            let mut held = slot.lock();
            drop(held.take_if(|value| Arc::strong_count(value) == 1));
        }
        let mut slots = self.slots.lock();
        // Another claim may have let go of the slot already, but it closed the value before that.
        if slots.get(&self.key).is_some_and(|slot| Arc::strong_count(slot) == 1) {
            slots.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;

    struct Exclusive<'a>(&'a AtomicBool);

    impl<'a> Exclusive<'a> {
        fn open(is_open: &'a AtomicBool) -> Result<Self, &'static str> {
            if is_open.swap(true, SeqCst) { Err("opened twice") } else { Ok(Self(is_open)) }
        }
    }

    impl Drop for Exclusive<'_> {
        fn drop(&mut self) {
            std::thread::yield_now();
            self.0.store(false, SeqCst);
        }
    }

    #[test]
    fn the_last_lease_closes_and_a_failure_is_forgotten() {
        let is_open = AtomicBool::new(false);
        let cache = Cache::default();
        assert_eq!(cache.lease(1, || Err("refused")).err(), Some("refused"));
        let [first, second] =
            [(); 2].map(|()| cache.lease(1, || Exclusive::open(&is_open)).unwrap());
        drop(first);
        assert!(is_open.load(SeqCst));
        drop(second);
        assert!(!is_open.load(SeqCst));
        assert!(cache.0.lock().is_empty());
    }

    #[test]
    fn an_open_never_overtakes_a_close() {
        let is_open = AtomicBool::new(false);
        let cache = Cache::default();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..500 {
                        let lease = cache.lease(1, || Exclusive::open(&is_open)).unwrap();
                        assert!(lease.0.load(SeqCst));
                    }
                });
            }
        });
        assert!(!is_open.load(SeqCst));
        assert!(cache.0.lock().is_empty());
    }
}
