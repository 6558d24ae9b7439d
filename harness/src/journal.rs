//! The file in which all processes of a case note what the verdict depends on. A note is there as
//! soon as it is made, so it survives its writer's death.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    panic,
    path::Path,
    sync::OnceLock,
    thread,
};

use serde::{Deserialize, Serialize};

use crate::{Outcome, options, scratch, warnings::Warning};

const NAME: &str = "journal";

/// Opened at the start, since a case may use up its descriptors.
static FILE: OnceLock<File> = OnceLock::new();

#[derive(Serialize, Deserialize)]
pub(crate) enum Entry {
    Warning(Warning),
    /// The case has dealt with the entry of this number, a warning.
    Taken(usize),
    /// Warnings that hold this text are no fault.
    Allowed(String),
    Fault(String),
    Ended(Outcome),
}

/// Opens the journal, and makes a panic on any thread a fault, even if it is caught.
pub(crate) fn open() {
    let file = File::options().append(true).create(true).open(scratch().join(NAME));
    FILE.set(file.expect("the journal can be opened")).expect("the journal is opened once");
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        let thread = thread::current();
        let thread = thread.name().unwrap_or("unnamed");
        write(&Entry::Fault(format!("thread `{thread}` of {} {panic}", process_name())));
    }));
}

pub(crate) fn process_name() -> String {
    env::var(options::PEER).unwrap_or_else(|_| "the case".to_owned())
}

pub(crate) fn write(entry: &Entry) {
    let line = serde_json::to_string(entry).expect("an entry is plain data") + "\n";
    let mut file = FILE.get().expect("only a case or a peer has a journal");
    file.write_all(line.as_bytes()).expect("the journal can be written");
}

pub(crate) fn read(scratch: &Path) -> io::Result<Vec<Entry>> {
    let text = fs::read(scratch.join(NAME))?;
    let whole_lines = text.split_inclusive(|&byte| byte == b'\n').filter(|l| l.ends_with(b"\n"));
    whole_lines.map(|line| Ok(serde_json::from_slice(line)?)).collect()
}
