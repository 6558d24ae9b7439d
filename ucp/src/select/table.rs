//! Ranks plans by size.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::{Plan, Route};
use crate::{Protocol, Reason, Refusal, uct::Cost};

/// No allocation is longer.
const MAX_LEN: usize = isize::MAX as usize;

/// The plan for every size up to `to`, from where the row before ends.
#[derive(Debug, Clone, Copy)]
struct Row {
    to: usize,
    plan: usize,
}

/// The cheapest plan for each size.
#[derive(Debug, Clone)]
pub(crate) struct Table {
    plans: Vec<Plan>,
    rows: Vec<Row>,
    forced: Option<Protocol>,
    /// The wait for a shared device that the ranking assumes, if any.
    pub device_wait_ns: Option<f64>,
    /// Whether the prices have measured waits in place of the guess at the peer's attention.
    pub is_repriced: bool,
    narrowed: Narrowed,
}

/// For each plan, the table that [`Table::without`] last gave. A copy of a table starts with none.
#[derive(Debug, Default)]
struct Narrowed(Mutex<BTreeMap<usize, Arc<Table>>>);

impl Clone for Narrowed {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Table {
    /// Of plans that cost the same, the earlier wins.
    pub(crate) fn new(plans: Vec<Plan>, forced: Option<Protocol>) -> Self {
        let mut table = Self {
            plans,
            rows: Vec::new(),
            forced,
            device_wait_ns: None,
            is_repriced: false,
            narrowed: Narrowed::default(),
        };
        table.rank();
        table
    }

    #[inline]
    pub(crate) fn plans(&self) -> &[Plan] {
        &self.plans
    }

    /// The index of the plan for `bytes` in this many pieces.
    #[inline(always)]
    pub(crate) fn pick(&self, bytes: usize, pieces: usize) -> Option<usize> {
        if pieces > 1 {
            return self.cheapest(bytes, pieces);
        }
        self.rows.iter().find(|row| bytes <= row.to).map(|row| row.plan)
    }

    pub(super) fn forces(&self, protocol: Protocol) -> bool {
        self.forced == Some(protocol)
    }

    pub(crate) fn find(&self, route: Route) -> Option<usize> {
        self.plans.iter().position(|plan| plan.route == route)
    }

    /// The usable routes with no detour, the cheapest first. A forced protocol rules the others out.
    pub(crate) fn one_sided(&self, (bytes, pieces): (usize, usize)) -> Vec<Route> {
        let usable = self.plans.iter().filter(|plan| plan.verdict.is_ok() && bytes <= plan.max_len);
        let is_forced = usable.clone().any(|plan| self.forces(plan.protocol));
        let fits = |plan: &&Plan| plan.detour == 0 && self.forces(plan.protocol) == is_forced;
        let mut plans = Vec::from_iter(usable.filter(fits));
        plans.sort_by(|a, b| {
            a.cost.time_ns(bytes, pieces).total_cmp(&b.cost.time_ns(bytes, pieces))
        });
        plans.into_iter().map(|plan| plan.route).collect()
    }

    /// Each inclusive range of sizes with the index of its plan.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let starts = [0].into_iter().chain(self.rows.iter().map(|row| row.to + 1));
        starts.zip(&self.rows).map(|(from, row)| (from, row.to, row.plan))
    }

    /// Takes a plan out, and lets the next ones take over.
    pub(crate) fn refuse(&mut self, plan: usize, refusal: Arc<Refusal>) {
        if self.plans[plan].verdict.is_ok() {
            self.plans[plan].verdict = Err(refusal);
            self.rank();
        }
    }

    /// A table in which this plan is refused. Ranking is slow, and many regions of one peer lose the
    /// same plan for the same reason, so they share the result.
    pub(crate) fn without(self: &Arc<Self>, plan: usize, refusal: Arc<Refusal>) -> Arc<Self> {
        let mut narrowed = self.narrowed.0.lock();
        let is_same = |it: &&Arc<Self>| it.plans[plan].verdict.as_ref().err() == Some(&refusal);
        narrowed.get(&plan).filter(is_same).cloned().unwrap_or_else(|| {
            let mut table = Self::clone(self);
            table.refuse(plan, refusal);
            let table = Arc::new(table);
            narrowed.insert(plan, table.clone());
            table
        })
    }

    /// Leaves the sizes above `max_len` to the other plans.
    pub(super) fn limit(&mut self, plan: usize, max_len: usize) {
        self.plans[plan].max_len = max_len;
        self.rank();
    }

    /// Ranks again, for a side that forces another protocol.
    pub(crate) fn force(&mut self, protocol: Option<Protocol>) {
        self.forced = protocol;
        self.rank();
    }

    /// Ranks again, among the plans for which `costs` has one cost to rank by and one to expect.
    pub(super) fn reprice(
        &mut self,
        wait_ns: Option<f64>,
        costs: impl Fn(&Plan) -> Option<[Cost; 2]>,
    ) {
        let mut weighed = self.clone();
        for (plan, weighed) in self.plans.iter_mut().zip(&mut weighed.plans) {
            let never = Cost { latency_ns: f64::MAX, ..plan.cost };
            [weighed.cost, plan.cost] = costs(plan).unwrap_or([never, plan.cost]);
        }
        weighed.rank();
        (self.rows, self.device_wait_ns, self.is_repriced) = (weighed.rows, wait_ns, true);
    }

    /// This table of sends, but eager at exactly the sizes at which `other` is.
    pub(crate) fn eager_as_in(mut self, other: &Self) -> Self {
        let mut rendezvous = self.clone();
        let eager = rendezvous.plans.iter_mut().filter(|plan| plan.route.way.is_eager());
        eager.for_each(|plan| plan.max_len = 0);
        rendezvous.rank();
        self.rows.clear();
        for (from, to, plan) in other.ranges() {
            let route = other.plans[plan].route;
            match self.find(route).filter(|_| route.way.is_eager()) {
                Some(eager) => extend(&mut self.rows, to, eager),
                None => (rendezvous.ranges().filter(|range| range.0 <= to && range.1 >= from))
                    .for_each(|(_, end, plan)| extend(&mut self.rows, end.min(to), plan)),
            }
        }
        self
    }

    /// If using `plan` is a fallback, the more direct plan that was lost, and why.
    pub(crate) fn fallback(&self, plan: usize) -> Option<(&Plan, &Refusal)> {
        let chosen = &self.plans[plan];
        if chosen.detour == 0 || Some(chosen.protocol) == self.forced {
            return None;
        }
        let better = self.plans.iter().filter(|plan| plan.detour < chosen.detour);
        let lost = better.filter_map(|plan| Some((plan, &**plan.verdict.as_ref().err()?)));
        let lost = lost.filter(|(_, refusal)| is_unexpected(refusal.reason));
        let (lost, refusal) = lost.min_by_key(|(plan, _)| plan.detour)?;
        // If a plan as direct as the lost one is still usable, the chosen plan won on price and is
        // no fallback.
        let as_direct = |plan: &Plan| {
            plan.verdict.is_ok() && plan.detour <= lost.detour && !plan.route.way.is_eager()
        };
        (!self.plans.iter().any(as_direct)).then_some((lost, refusal))
    }

    fn cheapest(&self, bytes: usize, pieces: usize) -> Option<usize> {
        self.cheapest_with(bytes, |_| pieces)
    }

    /// The index of the plan for `bytes` whose number of pieces depends on the route, as a view's does.
    #[inline]
    pub(crate) fn cheapest_with(
        &self,
        bytes: usize,
        pieces: impl Fn(Route) -> usize,
    ) -> Option<usize> {
        let usable = |(_, plan): &(usize, &Plan)| plan.verdict.is_ok() && bytes <= plan.max_len;
        let price = |(index, plan): (usize, &Plan)| {
            let time = plan.cost.time_ns(bytes, pieces(plan.route));
            (Some(plan.protocol) != self.forced, time, index)
        };
        let prices = self.plans.iter().enumerate().filter(usable).map(price);
        prices.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))).map(|(.., index)| index)
    }

    fn rank(&mut self) {
        self.rows = self.rows_by(|bytes| self.cheapest(bytes, 1));
    }

    /// This table, with the plan that `pick` gives for each size.
    pub(crate) fn ranked_by(&self, pick: impl Fn(usize) -> Option<usize>) -> Self {
        Self { rows: self.rows_by(pick), ..self.clone() }
    }

    fn rows_by(&self, pick: impl Fn(usize) -> Option<usize>) -> Vec<Row> {
        let mut rows = Vec::new();
        let mut from = 0;
        while from <= MAX_LEN
            && let Some(plan) = pick(from)
        {
            // Up to the next size limit, costs are linear in the size. So a plan wins one interval,
            // whose end a binary search finds.
            let limits = self.plans.iter().map(|plan| plan.max_len).filter(|&limit| limit >= from);
            let (mut to, mut limit) = (from, limits.fold(MAX_LEN, usize::min));
            if pick(limit) == Some(plan) {
                to = limit;
            }
            while to < limit {
                let middle = limit - (limit - to) / 2;
                match pick(middle) == Some(plan) {
                    true => to = middle,
                    false => limit = middle - 1,
                }
            }
            extend(&mut rows, to, plan);
            from = to + 1;
        }
        rows
    }
}

fn extend(rows: &mut Vec<Row>, to: usize, plan: usize) {
    match rows.last_mut() {
        Some(last) if last.plan == plan => last.to = to,
        _ => rows.push(Row { to, plan }),
    }
}

/// Whether a refusal should be reported as a fallback. Those that follow from the settings, or from
/// where the peer runs, are expected.
fn is_unexpected(reason: Reason) -> bool {
    !matches!(
        reason,
        Reason::Disabled
            | Reason::NotOnPeer
            | Reason::OtherHost
            | Reason::OtherProcess
            | Reason::Unsupported
            | Reason::NoHostMemory
            | Reason::NoDevice
            | Reason::DeviceNotInUse
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{select::Way, uct::Cost};

    fn plans() -> impl Strategy<Value = Vec<Plan>> {
        let max_len = prop_oneof![Just(usize::MAX), 0..1usize << 24];
        let figures = (0.0..1e5, 0.0..1e3, 0.1..2e3, max_len);
        prop::collection::vec(figures, 0..8).prop_map(|figures| {
            let plan = |(transport, (latency_ns, piece_ns, gb_s, max_len))| Plan {
                route: Route { staged: false, way: Way::Direct, transport: transport as u8 },
                protocol: Protocol::Direct,
                detour: 0,
                cost: Cost::new(latency_ns, piece_ns, gb_s),
                max_len,
                verdict: Ok(()),
            };
            figures.into_iter().enumerate().map(plan).collect()
        })
    }

    proptest! {
        #[test]
        fn rows_hold_the_cheapest_plan_at_every_edge(plans in plans(), size in 0..1usize << 32) {
            let table = Table::new(plans.clone(), None);
            let edges = table.ranges().flat_map(|(from, to, _)| [from, to]);
            for size in edges.chain([size]) {
                let fitting = plans.iter().filter(|plan| size <= plan.max_len);
                let least = fitting.map(|plan| plan.cost.time_ns(size, 1)).reduce(f64::min);
                let picked = table.pick(size, 1).map(|plan| plans[plan].cost.time_ns(size, 1));
                prop_assert_eq!(picked, least, "{} bytes", size);
            }
        }
    }
}
