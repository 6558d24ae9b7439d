//! The warnings of a case and its peers. One that is neither taken nor allowed fails the case.

use std::{collections::HashSet, fmt, fmt::Write};

use serde::{Deserialize, Serialize};
use tracing::{Event, Subscriber, field::Field, level_filters::LevelFilter};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use crate::{
    Outcome, eventually, fail,
    journal::{self, Entry},
    scratch,
};

/// A `tracing` event of level WARN or ERROR.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Warning {
    /// `the case`, or the [name](crate::Peer::name) of a peer.
    pub process: String,
    /// The message, then its other fields as `name=value`.
    pub text: String,
}

/// Lets any number of warnings that hold `text` pass, earlier ones too.
pub fn allow(text: &str) {
    journal::write(&Entry::Allowed(text.to_owned()));
}

/// Waits for a warning that holds `text`, and takes that one. A second one still fails the case.
#[track_caller]
pub fn expect(text: &str) -> Outcome<Warning> {
    let find = || -> Outcome<_> {
        let entries = journal::read(&scratch())?;
        Ok(untaken(&entries).into_iter().find(|(_, warning)| warning.text.contains(text)))
    };
    eventually(&format!("a warning says `{text}`"), || Ok(find()?.is_some()))?;
    let Some((number, warning)) = find()? else { return fail("another thread took the warning") };
    journal::write(&Entry::Taken(number));
    Ok(warning)
}

/// Takes all the warnings so far.
pub fn take() -> Outcome<Vec<Warning>> {
    let (numbers, warnings): (Vec<_>, _) = untaken(&journal::read(&scratch())?).into_iter().unzip();
    numbers.into_iter().for_each(|number| journal::write(&Entry::Taken(number)));
    Ok(warnings)
}

fn untaken(entries: &[Entry]) -> Vec<(usize, Warning)> {
    let taken = |entry: &Entry| if let Entry::Taken(number) = entry { Some(*number) } else { None };
    let taken: HashSet<_> = entries.iter().filter_map(taken).collect();
    let untaken = |(number, entry): (usize, &Entry)| match entry {
        Entry::Warning(warning) if !taken.contains(&number) => Some((number, warning.clone())),
        _ => None,
    };
    entries.iter().enumerate().filter_map(untaken).collect()
}

pub(crate) fn unexpected(entries: &[Entry]) -> impl Iterator<Item = Warning> {
    untaken(entries).into_iter().map(|(_, warning)| warning).filter(|warning| {
        !entries.iter().any(|e| matches!(e, Entry::Allowed(text) if warning.text.contains(text)))
    })
}

/// Sends this process's warnings to the journal.
pub(crate) fn collect() {
    let subscriber = tracing_subscriber::registry().with(LevelFilter::WARN).with(Collector);
    tracing::subscriber::set_global_default(subscriber).expect("the harness subscribes first");
}

struct Collector;

impl<S: Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => text.insert_str(0, &format!("{value:?}")),
            name => write!(text, " {name}={value:?}").expect("a string takes any text"),
        });
        let process = journal::process_name();
        eprintln!("warning in {process}: {text}");
        journal::write(&Entry::Warning(Warning { process, text }));
    }
}
