//! Reads the settings. The builder overrides the environment, which overrides the file, which
//! overrides the defaults.

mod table;
pub(crate) mod tls;
mod value;

use std::{collections::BTreeSet, ffi::OsString, fmt, path::PathBuf, time::Duration};

use parking_lot::Mutex;
use serde::Serialize;
pub(crate) use tls::{Named, Usage, split_list};
use tracing::level_filters::LevelFilter;
pub use value::parse_size;
pub(crate) use value::unknown;

use crate::{
    Error, ErrorKind, Protocol, Result,
    base::{MIN_MESSAGE_WINDOW, warn},
    select::SharingMode,
    uct::{Setting, SettingKind, Settings},
};

const PREFIX: &str = "ferrolane_";
/// The variable that names the file.
const FILE_VARIABLE: &str = "config";
/// Variables that belong to the test harness.
const TEST_PREFIX: &str = "test_";
const MAX_FILE_LEN: u64 = 1 << 20;

/// Where a setting's value came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    /// Nobody set it, or only [`ContextBuilder::set_default`](crate::ContextBuilder::set_default).
    Default,
    /// The file that `FERROLANE_CONFIG` names.
    File,
    /// A `FERROLANE_*` variable.
    Environment,
    /// [`ContextBuilder::set`](crate::ContextBuilder::set).
    Builder,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A setting and the value in force.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SettingValue {
    /// Its lower-case name, without `FERROLANE_`.
    pub name: &'static str,
    /// The value as it was typed. A secret is hidden.
    pub value: String,
    /// The value if nobody sets it.
    pub default: &'static str,
    /// Who set it.
    pub source: Source,
    /// What it does.
    pub help: &'static str,
}

/// Where TCP is encrypted. The values travel in greetings, and the higher one wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Encrypt {
    Never = 0,
    Auto = 1,
    Always = 2,
}

/// The settings in force. Those that this crate uses often are parsed into fields.
pub(crate) struct Config {
    pub listed: Vec<SettingValue>,
    pub values: Settings,
    pub strict: bool,
    pub forced: Option<Protocol>,
    pub sharing: SharingMode,
    pub allow_unauthenticated: bool,
    pub encrypt: Encrypt,
    pub timeout: Duration,
    pub spin: Duration,
    pub message_window: usize,
    pub buffered_send: usize,
    /// The finest events that go to standard error.
    pub log: LevelFilter,
}

/// One `name = value` as somebody typed it.
struct Assignment {
    name: String,
    value: String,
    source: Source,
    /// How an error refers to it.
    label: String,
}

impl Assignment {
    fn in_code((name, value): &(String, String), source: Source) -> Self {
        let label = format!("setting `{name}`");
        Self { name: canonical(name), value: value.clone(), source, label }
    }
}

/// Every assignment, with the highest precedence last. They are checked only after the plugins have
/// declared their settings.
pub(crate) struct Typed(Vec<Assignment>);

impl Typed {
    pub(crate) fn gather(
        variables: impl Iterator<Item = (OsString, OsString)>,
        of_builder: &[(String, String)],
    ) -> Result<Self> {
        let (file, from_environment) = read_environment(variables)?;
        let mut assignments = file.map(read_file).transpose()?.unwrap_or_default();
        assignments.extend(from_environment);
        assignments.extend(of_builder.iter().map(|it| Assignment::in_code(it, Source::Builder)));
        Ok(Self(assignments))
    }

    /// Adds assignments that all others override.
    pub(crate) fn with_defaults(self, defaults: &[(String, String)]) -> Self {
        let defaults = defaults.iter().map(|it| Assignment::in_code(it, Source::Default));
        Self(defaults.chain(self.0).collect())
    }

    pub(crate) fn get(&self, name: &str) -> Option<(&str, Source)> {
        self.0.iter().rfind(|it| it.name == name).map(|it| (&*it.value, it.source))
    }
}

/// Checks that a plugin's setting has a valid default, and does not clash with a setting of this
/// crate or of another transport.
pub(crate) fn check_declaration<'a>(
    setting: &Setting,
    of_others: impl Iterator<Item = &'a Setting>,
) -> Result<(), String> {
    let mut known = table::SETTINGS.iter().chain(of_others);
    if setting.name == FILE_VARIABLE
        || setting.name.starts_with(TEST_PREFIX)
        || known.any(|known| known.name == setting.name && known.kind != setting.kind)
    {
        return Err("the name has another meaning already".into());
    }
    value::parse(setting.kind, setting.default).map(drop)
}

impl Config {
    pub(crate) fn load<'a>(
        of_transports: impl Iterator<Item = &'a Setting>,
        Typed(assignments): Typed,
    ) -> Result<Self> {
        let mut table = table::SETTINGS.to_vec();
        for setting in of_transports {
            if !table.iter().any(|known| known.name == setting.name) {
                table.push(*setting);
            }
        }
        check_names(&table, &assignments)?;

        let (mut listed, mut values) = (Vec::new(), Settings::default());
        for &Setting { name, kind, default, help } in &table {
            let assigned = assignments.iter().rfind(|assignment| assignment.name == name);
            let (text, source, label) = assigned
                .map_or((default, Source::Default, name), |it| (&it.value, it.source, &it.label));
            values.insert(name, value::parse(kind, text).map_err(|why| wrong(label, why))?);
            let hidden = kind == SettingKind::Secret && !text.trim().is_empty();
            let value = if hidden { "(hidden)" } else { text.trim() }.into();
            listed.push(SettingValue { name, value, default, source, help });
        }
        Self::from_values(listed, values)
    }

    fn from_values(listed: Vec<SettingValue>, values: Settings) -> Result<Self> {
        let forced = values.text("proto");
        let config = Self {
            listed,
            strict: values.flag("strict") == Some(true),
            forced: Protocol::ALL.into_iter().find(|protocol| Some(protocol.name()) == forced),
            sharing: match values.text("shared_gpu") {
                Some("own") => SharingMode::Own,
                Some("peer") => SharingMode::Peer,
                _ => SharingMode::Auto,
            },
            allow_unauthenticated: values.flag("allow_unauthenticated") == Some(true),
            encrypt: match values.text("encrypt") {
                Some("never") => Encrypt::Never,
                Some("always") => Encrypt::Always,
                _ => Encrypt::Auto,
            },
            timeout: values.duration("timeout").unwrap_or_default(),
            spin: values.duration("spin").unwrap_or_default(),
            message_window: values.size("message_window").unwrap_or_default(),
            buffered_send: values.size("buffered_send").unwrap_or_default(),
            log: values.text("log").and_then(|it| it.parse().ok()).unwrap_or(LevelFilter::WARN),
            values,
        };
        if config.timeout.is_zero() {
            return Err(config.wrong("timeout", "it must be above zero"));
        }
        if config.message_window < MIN_MESSAGE_WINDOW {
            return Err(config.wrong("message_window", "it must be at least 64k"));
        }
        Ok(config)
    }

    pub(crate) fn copy_threads(&self) -> Result<usize> {
        let count = self.text("copy_threads").trim().parse().ok().filter(|&count| count <= 64);
        count.ok_or_else(|| self.wrong("copy_threads", "it must be a whole number from 0 to 64"))
    }

    pub(crate) fn text(&self, name: &str) -> &str {
        self.values.text(name).unwrap_or_default()
    }

    /// An error that names a setting, its value and who set it.
    pub(crate) fn wrong(&self, name: &str, why: impl fmt::Display) -> Error {
        let typed = self.listed.iter().find(|setting| setting.name == name);
        let typed = typed.map(|it| format!("={} (from the {})", it.value, it.source));
        wrong(&(variable(name) + &typed.unwrap_or_default()), why)
    }
}

fn wrong(label: &str, why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Config, format!("{label}: {why}"))
}

fn variable(name: &str) -> String {
    format!("{PREFIX}{name}").to_uppercase()
}

fn canonical(name: &str) -> String {
    let name = name.trim().to_lowercase().replace('-', "_");
    name.strip_prefix(PREFIX).unwrap_or(&name).into()
}

/// Warns of each unknown name in the environment and the file, once in a process. An unknown name
/// from the builder is an error, since it is the program's own mistake.
fn check_names(table: &[Setting], assignments: &[Assignment]) -> Result<()> {
    static WARNED_OF: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

    for (index, Assignment { name, value, source, label }) in assignments.iter().enumerate() {
        let is_in_code = matches!(source, Source::Builder | Source::Default);
        if !table.iter().any(|setting| setting.name == name) {
            let known = table.iter().map(|setting| setting.name);
            let nearest = match source {
                Source::Environment => variable(value::nearest(name, known.chain([FILE_VARIABLE]))),
                _ => value::nearest(name, known).into(),
            };
            let why = format!("there is no such setting; did you mean `{nearest}`?");
            if is_in_code {
                return Err(wrong(label, why));
            }
            if WARNED_OF.lock().insert(label.clone()) {
                warn(&format!("{label} is ignored: {why}"));
            }
        }
        // The environment and the file have no order, so two different values in one of them are an
        // error.
        let rival = assignments[..index].iter().find(|other| {
            (&other.name, other.source) == (name, *source) && other.value.trim() != value.trim()
        });
        if let Some(rival) = rival.filter(|_| !is_in_code) {
            return Err(wrong(label, format!("it contradicts {}", rival.label)));
        }
    }
    Ok(())
}

fn read_environment(
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Result<(Option<PathBuf>, Vec<Assignment>)> {
    let (mut file, mut assignments) = (None, Vec::new());
    for (label, value) in variables {
        let label = label.to_string_lossy().into_owned();
        let name = canonical(&label);
        if !label.trim().to_lowercase().starts_with(PREFIX) || name.starts_with(TEST_PREFIX) {
            continue;
        }
        let value = value.into_string().map_err(|_| wrong(&label, "its value is not UTF-8"))?;
        if name == FILE_VARIABLE {
            file = Some(value.trim()).filter(|path| !path.is_empty()).map(PathBuf::from);
        } else {
            assignments.push(Assignment { name, value, source: Source::Environment, label });
        }
    }
    Ok((file, assignments))
}

fn read_file(path: PathBuf) -> Result<Vec<Assignment>> {
    use std::io::Read;

    let file = format!("{}={}", variable(FILE_VARIABLE), path.display());
    let text = std::fs::File::open(&path)
        .and_then(|opened| std::io::read_to_string(opened.take(MAX_FILE_LEN + 1)))
        .map_err(|cause| wrong(&file, format!("cannot read it as UTF-8 text: {cause}")))?;
    if text.len() as u64 > MAX_FILE_LEN {
        return Err(wrong(&file, "it is larger than 1 MiB"));
    }
    // The parser's own report quotes the line, which may hold the token.
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = 1 + before.matches('\n').count();
        let column = 1 + before.chars().rev().take_while(|&letter| letter != '\n').count();
        wrong(&file, format!("line {line} is not TOML at column {column}: {}", error.message()))
    })?;
    let assign = |(name, value): (String, toml::Value)| {
        let label = format!("`{name}` in {}", path.display());
        let why = "settings stand at the top of the file, as a string, number, boolean or list";
        let value = toml_text(&value).ok_or_else(|| wrong(&label, why))?;
        Ok(Assignment { name: canonical(&name), value, source: Source::File, label })
    };
    table.into_iter().map(assign).collect()
}

fn toml_text(value: &toml::Value) -> Option<String> {
    match value {
        toml::Value::String(text) => Some(text.clone()),
        toml::Value::Integer(number) => Some(number.to_string()),
        toml::Value::Float(number) => Some(number.to_string()),
        toml::Value::Boolean(flag) => Some(flag.to_string()),
        toml::Value::Array(items) => {
            Some(items.iter().map(toml_text).collect::<Option<Vec<_>>>()?.join(","))
        }
        toml::Value::Datetime(_) | toml::Value::Table(_) => None,
    }
}
