//! Collects samples, and prints their medians and growth as rows of a Markdown table.

use std::time::Instant;

use crate::{Outcome, route::Route};

/// The most that a cost may grow by when the size grows tenfold.
const LIMIT: f64 = 12.0;

#[derive(Clone, Copy)]
pub(crate) enum Unit {
    /// Of work that grows with the size.
    Micros,
    /// Of work that does not, and so is judged as if it were done once for each of the size.
    MicrosEach,
    KiB,
    Count,
}

impl Unit {
    fn is_time(self) -> bool {
        matches!(self, Self::Micros | Self::MicrosEach)
    }

    /// Below this a figure is noise, such as the heap's slack, and counts as this much.
    fn resolution(self) -> f64 {
        match self {
            Self::Micros | Self::MicrosEach => 0.0,
            Self::KiB => 64.0,
            Self::Count => 4.0,
        }
    }

    fn show(self, value: f64) -> String {
        match self {
            Self::Micros | Self::MicrosEach if value < 10.0 => format!("{value:.2} us"),
            Self::Micros | Self::MicrosEach if value < 1e3 => format!("{value:.0} us"),
            Self::Micros | Self::MicrosEach => format!("{:.1} ms", value / 1e3),
            Self::KiB if value < 10240.0 => format!("{value:.0} KiB"),
            Self::KiB => format!("{:.1} MiB", value / 1024.0),
            Self::Count => format!("{value:.0}"),
        }
    }
}

struct Row {
    name: &'static str,
    unit: Unit,
    /// Each with its size.
    samples: Vec<(usize, f64)>,
}

impl Row {
    fn median(&self, size: usize) -> f64 {
        let mut values =
            Vec::from_iter(self.samples.iter().filter(|it| it.0 == size).map(|it| it.1));
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    }

    /// Scaled to a tenfold size.
    fn growth(&self, from: usize, to: usize) -> f64 {
        let cost = |size| self.median(size).max(self.unit.resolution());
        let scale = match self.unit {
            Unit::MicrosEach => 10.0,
            _ => 10.0 * from as f64 / to as f64,
        };
        cost(to) / cost(from) * scale
    }
}

#[derive(Default)]
pub(crate) struct Table {
    rows: Vec<Row>,
    /// The size that samples are being taken at.
    pub size: usize,
    /// Times are discarded, since this round touches its memory for the first time.
    pub is_cold: bool,
}

impl Table {
    pub(crate) fn add(&mut self, name: &'static str, unit: Unit, value: f64) {
        if self.is_cold && unit.is_time() {
            return;
        }
        let sample = (self.size, value);
        match self.rows.iter_mut().find(|row| row.name == name) {
            Some(row) => row.samples.push(sample),
            None => self.rows.push(Row { name, unit, samples: vec![sample] }),
        }
    }

    pub(crate) fn time<T>(
        &mut self,
        name: &'static str,
        work: impl FnOnce() -> ferrolane::Result<T>,
    ) -> Outcome<T> {
        let (value, micros) = timed(work)?;
        self.add(name, Unit::Micros, micros);
        Ok(value)
    }

    /// The mean of `times` calls, for work that should cost the same at every size.
    pub(crate) fn time_each(
        &mut self,
        name: &'static str,
        times: usize,
        mut work: impl FnMut() -> ferrolane::Result<()>,
    ) -> Outcome {
        let ((), micros) = timed(|| (0..times).try_for_each(|_| work()))?;
        self.add(name, Unit::MicrosEach, micros / times as f64);
        Ok(())
    }

    pub(crate) fn print(mut self, route: Route, sizes: &[usize]) {
        self.rows.sort_by_key(|row| !row.unit.is_time());
        for row in self.rows {
            let figures = Vec::from_iter(sizes.iter().map(|&size| row.unit.show(row.median(size))));
            let growths = Vec::from_iter(sizes.windows(2).map(|it| row.growth(it[0], it[1])));
            let verdict = if growths.iter().all(|&it| it <= LIMIT) { "met" } else { "missed" };
            let growths = Vec::from_iter(growths.iter().map(|it| format!("{it:.1}"))).join(", ");
            let (name, figures) = (row.name, figures.join(" | "));
            println!("| {} | {name} | {figures} | {growths} | {verdict} |", route.name);
        }
    }
}

pub(crate) fn print_head(dimension: &str, sizes: &[usize]) {
    let columns = String::from_iter(sizes.iter().map(|size| format!(" {size} {dimension} |")));
    println!("\n| Over | Cost |{columns} Growth per tenfold | At most {LIMIT} |");
    println!("|---|---|{}--:|---|", "--:|".repeat(sizes.len()));
}

/// With the microseconds that it took.
pub(crate) fn timed<T>(work: impl FnOnce() -> ferrolane::Result<T>) -> Outcome<(T, f64)> {
    let started = Instant::now();
    let value = work()?;
    Ok((value, started.elapsed().as_secs_f64() * 1e6))
}
