//! The `uct` contract.

use std::sync::Arc;

use ferrolane_harness::{
    Suite,
    conformance::{self, Reach},
};
use ferrolane_tl_ofi::Ofi;
use ferrolane_uct::{Environment, Md, Refusal, Setting, Transport, Value};

/// The transport with fixed settings. Its capabilities choose the cases before a case's own apply.
struct Preset {
    name: &'static str,
    values: Vec<(&'static str, Value)>,
}

// SAFETY: it changes only the settings of `ofi`.
unsafe impl Transport for Preset {
    fn name(&self) -> &str {
        self.name
    }

    fn settings(&self) -> &[Setting] {
        Ofi.settings()
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        let mut environment = environment.clone();
        for (name, value) in &self.values {
            environment.settings.insert(name, value.clone());
        }
        Ofi.open(&environment)
    }
}

pub(crate) fn add(suite: &mut Suite, name: &'static str, settings: &[(&'static str, &str)]) {
    let values = settings.iter().map(|&(name, text)| (name, Value::Text(text.into()))).collect();
    let preset = Arc::new(Preset { name, values });
    suite.group("conformance", |suite| conformance::add(suite, preset, Reach::Network));
}
