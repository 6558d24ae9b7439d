//! UCX's variables, as a client reads, changes and prints them. Any name is taken.

use std::{collections::BTreeMap, env, fmt};

pub(crate) struct Config(BTreeMap<String, String>);

impl Config {
    /// Reads each `UCX_NAME`, which `PREFIX_UCX_NAME` overrides.
    pub(crate) fn read(prefix: Option<&str>) -> Self {
        let mut config = Self(["TLS", "NET_DEVICES"].map(|it| (it.into(), "all".into())).into());
        for prefix in ["UCX_".to_owned()].into_iter().chain(prefix.map(|it| format!("{it}_UCX_"))) {
            for (name, value) in env::vars_os() {
                if let Some(name) = name.to_string_lossy().strip_prefix(&prefix) {
                    config.set(name, &value.to_string_lossy());
                }
            }
        }
        config
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) {
        self.0.insert(name.into(), value.into());
    }

    pub(crate) fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |value| value)
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = self.0.iter().map(|(name, value)| (name, value.replace('\n', " ")));
        lines.try_for_each(|(name, value)| writeln!(f, "UCX_{name}={value}"))
    }
}
