//! Which pairs of adapters carry the transfers between two kinds of memory.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use crate::routes::Route;

/// How fast each adapter of one host reaches some memory, in GB/s.
#[derive(Debug, Clone, Default)]
pub(crate) struct Rates {
    by_adapter: Arc<[Option<f64>]>,
    is_of_gpu: bool,
    /// A hash of the rest, since every operation looks its lanes up.
    class: u64,
}

impl Rates {
    pub(crate) fn new(by_adapter: Vec<Option<f64>>, is_of_gpu: bool) -> Self {
        let bits = Vec::from_iter(by_adapter.iter().map(|rate| rate.map(f64::to_bits)));
        let class = BuildHasherDefault::<DefaultHasher>::new().hash_one((bits, is_of_gpu));
        Self { by_adapter: by_adapter.into(), is_of_gpu, class }
    }

    /// `None` if that adapter must not be used.
    #[inline]
    pub(crate) fn of(&self, adapter: usize) -> Option<f64> {
        *self.by_adapter.get(adapter)?
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Lane {
    /// The number of its route.
    pub path: usize,
    /// The rate of its slower end.
    pub gb_s: f64,
    /// It is used only while no earlier lane works.
    pub is_spare: bool,
}

/// The routes to one peer, and the lanes that have been made of them.
pub(crate) struct Lanes {
    routes: Vec<Route>,
    known: Vec<([u64; 2], Arc<[Lane]>)>,
}

impl Lanes {
    pub(crate) fn new(routes: Vec<Route>) -> Self {
        Self { routes, known: Vec::new() }
    }

    #[inline]
    pub(crate) fn between(&mut self, ours: &Rates, theirs: &Rates) -> &Arc<[Lane]> {
        let classes = [ours.class, theirs.class];
        let at = self.known.iter().position(|(known, _)| *known == classes).unwrap_or_else(|| {
            self.known.push((classes, rank(&self.routes, ours, theirs).into()));
            self.known.len() - 1
        });
        &self.known[at].1
    }
}

/// The fastest come first, and no two that are used together share an adapter. A GPU's memory takes
/// only its fastest, which leaves other GPUs' adapters to them.
#[cold]
pub(crate) fn rank(routes: &[Route], ours: &Rates, theirs: &Rates) -> Vec<Lane> {
    let mut rated = Vec::from_iter(routes.iter().enumerate().filter_map(|(path, route)| {
        let (a, b) = (ours.of(route.ours)?, theirs.of(route.theirs)?);
        Some((path, [a.min(b), a.max(b)]))
    }));
    rated.sort_by(|(_, a), (_, b)| b[0].total_cmp(&a[0]).then(b[1].total_cmp(&a[1])));
    let is_of_gpu = ours.is_of_gpu || theirs.is_of_gpu;
    let (mut lanes, mut taken) = (Vec::new(), [BTreeSet::new(), BTreeSet::new()]);
    // An adapter that is left over makes a spare with one that is taken.
    for may_share in [false, true] {
        for &(path, rates) in &rated {
            let Route { ours, theirs } = routes[path];
            let is_free = [!taken[0].contains(&ours), !taken[1].contains(&theirs)];
            if is_free == [true; 2] || (may_share && is_free != [false; 2]) {
                taken[0].insert(ours);
                taken[1].insert(theirs);
                let is_spare = may_share || (is_of_gpu && rates != rated[0].1);
                lanes.push(Lane { path, gb_s: rates[0], is_spare });
            }
        }
    }
    lanes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pairs that are used together, and the spares. Every adapter reaches every other, and a
    /// rate of 0 stands for none.
    fn pairs(ours: &[u8], theirs: &[u8], is_of_gpu: bool) -> [Vec<(usize, usize)>; 2] {
        let all = (0..ours.len()).flat_map(|a| (0..theirs.len()).map(move |b| (a, b)));
        let mut all = Vec::from_iter(all);
        all.sort_by_key(|(a, b)| a != b);
        let rates = |list: &[u8]| {
            let rates = list.iter().map(|&rate| (rate > 0).then_some(f64::from(rate)));
            Rates::new(rates.collect(), is_of_gpu)
        };
        let mut lanes =
            Lanes::new(all.iter().map(|&(ours, theirs)| Route { ours, theirs }).collect());
        let lanes = lanes.between(&rates(ours), &rates(theirs));
        [false, true].map(|is_spare| {
            lanes.iter().filter(|it| it.is_spare == is_spare).map(|it| all[it.path]).collect()
        })
    }

    #[test]
    fn host_memory_takes_every_adapter_once() {
        assert_eq!(pairs(&[10, 40], &[40, 10], false), [vec![(1, 0), (0, 1)], vec![]]);
        assert_eq!(pairs(&[40, 40], &[40], false), [[(0, 0)], [(1, 0)]]);
    }

    #[test]
    fn each_end_takes_the_adapters_beside_its_gpu() {
        let [used, spare] = pairs(&[40, 40, 16, 16], &[16, 16, 40, 40], true);
        assert_eq!((used, spare), (vec![(0, 2), (1, 3)], vec![(2, 0), (3, 1)]));
        assert_eq!(pairs(&[16, 40, 0], &[40; 3], true)[0], [(1, 1)]);
        assert_eq!(pairs(&[40; 2], &[0; 2], true), [[], []]);
    }
}
