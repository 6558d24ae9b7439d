//! Turns what people type into values.

use std::time::Duration;

use crate::{
    Error, ErrorKind, Result,
    uct::{SettingKind, Value},
};

const YES: [&str; 5] = ["y", "yes", "on", "true", "1"];
const NO: [&str; 5] = ["n", "no", "off", "false", "0"];

/// Longer than anyone waits, and short enough to add to a clock.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// Reads a size such as `4096`, `4k`, `4KiB` or `1.5M`. Units are powers of two.
pub fn parse_size(text: &str) -> Result<usize> {
    // The parser's rounding overflows on more digits than a `u64` always holds.
    let size = match text.matches(|letter: char| letter.is_ascii_digit()).count() {
        ..=19 => parse_size::Config::new().with_binary().parse_size(text.trim()),
        _ => Err(parse_size::Error::PosOverflow),
    };
    size.map(|size| size as usize).map_err(|cause| {
        let message = format!("`{text}` is no size such as 4096, 4k or 1.5M ({cause})");
        Error::new(ErrorKind::InvalidArgument, message)
    })
}

/// The error is a sentence about the value.
pub(super) fn parse(kind: SettingKind, text: &str) -> Result<Value, String> {
    let text = text.trim();
    let word = text.to_lowercase();
    match kind {
        SettingKind::Flag if YES.contains(&&*word) => Ok(Value::Flag(true)),
        SettingKind::Flag if NO.contains(&&*word) => Ok(Value::Flag(false)),
        SettingKind::Flag => Err(unknown("value", text, ["yes", "no"])),
        SettingKind::Size => parse_size(text).map(Value::Size).map_err(|error| error.to_string()),
        SettingKind::Duration => parse_duration(&word).map(Value::Duration),
        SettingKind::Choice(choices) => match word.replace('-', "_") {
            word if choices.contains(&&*word) => Ok(Value::Text(word)),
            _ => Err(unknown("value", text, choices.iter().copied())),
        },
        _ => Ok(Value::Text(text.into())),
    }
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    duration
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or_else(|| format!("`{text}` is no time of up to a year, such as 10s, 5ms or 200us"))
}

/// The known name that `typed` most likely meant.
pub(super) fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> &'a str {
    let typed = typed.to_lowercase();
    known.into_iter().min_by_key(|name| strsim::damerau_levenshtein(&typed, name)).unwrap_or("")
}

/// Says that `typed` is no known `thing`, which one is nearest, and which there are.
pub(crate) fn unknown<'a>(
    thing: &str,
    typed: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let nearest = nearest(typed, known.iter().copied());
    format!("unknown {thing} `{typed}`; did you mean `{nearest}`? (known: {})", known.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_two_in_any_spelling() {
        for (text, size) in
            [("4096", 4096), ("4k", 4096), (" 4 KiB\r\n", 4096), ("4KB", 4096), ("1.5m", 3 << 19)]
        {
            assert_eq!(parse_size(text).unwrap(), size, "{text:?}");
        }
        for text in ["", "k", "-1", "4x", "1,5M", "99999999999T", "184467440737095516159"] {
            assert_eq!(parse_size(text).unwrap_err().kind(), ErrorKind::InvalidArgument, "{text}");
        }
    }

    #[test]
    fn a_bare_time_is_in_seconds() {
        for (text, micros) in [("2", 2_000_000), ("0.5", 500_000), ("5 MS", 5_000), ("0", 0)] {
            let want = Value::Duration(Duration::from_micros(micros));
            assert_eq!(parse(SettingKind::Duration, text), Ok(want), "{text}");
        }
        for text in ["-1", "inf", "nan", "soon", "1e18"] {
            assert!(parse(SettingKind::Duration, text).is_err(), "{text}");
        }
    }
}
