//! Tables that must have a row for each of something.

use std::collections::BTreeSet;

use ferrolane::Reason;
use ferrolane_harness::{Outcome, Suite, cases};
use serde::{
    Deserialize,
    de::value::{Error, U32Deserializer},
};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [every_reason_code_has_something_to_do]);
}

fn every_reason_code_has_something_to_do() -> Outcome {
    let variants = (0..).map_while(|n| Reason::deserialize(U32Deserializer::<Error>::new(n)).ok());
    let codes: BTreeSet<_> = variants.map(Reason::code).collect();
    let rows = include_str!("../../../../docs/reasons.md").lines().filter_map(|line| {
        let (code, rest) = line.strip_prefix("| `")?.split_once("` | ")?;
        let (_meaning, advice) = rest.split_once(" | ")?;
        advice.contains(char::is_alphabetic).then_some(code)
    });
    assert_eq!(rows.collect::<BTreeSet<_>>(), codes);
    Ok(())
}
