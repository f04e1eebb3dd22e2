//! Text for people: escaping, and settings as they are typed, saved and shown.

use std::fmt::{self, Write};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use crate::error::{Result, error};

/// Shows text with everything that a terminal or a log reader would act on escaped.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for c in self.0.chars() {
            let reorders_text = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if c.is_control() || reorders_text {
                write!(f, "{}", c.escape_default())?;
            } else {
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}

/// A user's name or key in quotes, escaped and short enough for a message.
pub fn quoted(text: &str) -> String {
    let end = text.floor_char_boundary(120);
    format!(
        "{:?}{}",
        &text[..end],
        if end < text.len() { "..." } else { "" }
    )
}

/// Cuts text to at most `limit` bytes, and marks the cut.
pub fn clip(mut text: String, limit: usize) -> String {
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit - 3));
        text.push_str("...");
    }
    text
}

/// Removes surrounding white space and a byte-order mark.
pub fn tidy(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Splits `1.5 rest` into the number and the rest.
fn leading_number(text: &str) -> Option<(f64, &str)> {
    let end = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

/// Reads `500ms`, `10s`, `1h 30m`, bare seconds, or `never` for no limit.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let wrong = || {
        error!(
            InvalidArgument,
            "{} is not a duration; write it as 500ms, 10s, 5m or 2h",
            quoted(text)
        )
    };
    let lower = tidy(text).to_lowercase();
    if matches!(lower.as_str(), "never" | "inf" | "infinite") {
        return Ok(Duration::MAX);
    }
    // humantime knows the units. Its own numbers will not do: it refuses `.5s` and `0.001h`, and takes
    // `1 2s` for twelve seconds.
    let mut rest = lower.as_str();
    let mut total: Option<f64> = None;
    while !rest.is_empty() {
        let (number, tail) = leading_number(rest).ok_or_else(wrong)?;
        let unit_end = tail.find(|c: char| !c.is_alphabetic());
        let (unit, tail) = tail.split_at(unit_end.unwrap_or(tail.len()));
        let unit = match unit {
            "" if total.is_none() && tail.is_empty() => "s",
            "millisecond" | "milliseconds" => "ms",
            unit => unit,
        };
        let one = humantime::parse_duration(&format!("1{unit}")).map_err(|_| wrong())?;
        total = Some(total.unwrap_or(0.0) + number * one.as_secs_f64());
        rest = tail.trim_start();
    }
    Duration::try_from_secs_f64(total.ok_or_else(wrong)?).map_err(|_| wrong())
}

/// Reads `64MiB`, `1.5 gib`, `10MB` or bare bytes. A single letter is the binary unit.
pub fn parse_size(text: &str) -> Result<u64> {
    let wrong = || {
        error!(
            InvalidArgument,
            "{} is not a size; write it as 4096, 64MiB or 4GiB",
            quoted(text)
        )
    };
    let lower = tidy(text).to_lowercase();
    let (number, unit) = leading_number(&lower).ok_or_else(wrong)?;
    let scale = match unit.strip_prefix(['k', 'm', 'g', 't']) {
        None if matches!(unit, "" | "b") => 1.0,
        None => return Err(wrong()),
        Some(suffix) => {
            let power = 1 + "kmgt".find(&unit[..1]).ok_or_else(wrong)? as i32;
            match suffix {
                "" | "i" | "ib" => 1024f64.powi(power),
                "b" => 1000f64.powi(power),
                _ => return Err(wrong()),
            }
        }
    };
    let bytes = number * scale;
    if bytes < u64::MAX as f64 {
        Ok(bytes as u64)
    } else {
        Err(wrong())
    }
}

/// Reads `8` or `ps=2,worker=8` as each job's name, if it has one, and its number of tasks.
pub fn parse_job_sizes(text: &str) -> Result<Vec<(Option<&str>, usize)>> {
    let mut jobs = Vec::new();
    for part in tidy(text).trim_end_matches(',').split(',') {
        let (name, count) = match part.split_once('=') {
            Some((name, count)) => (Some(name.trim()), count),
            None => (None, part),
        };
        let Ok(count) = count.trim().parse() else {
            let text = quoted(text);
            return Err(error!(
                InvalidArgument,
                "{text} is not a cluster; write it as 8 or ps=2,worker=8"
            ));
        };
        jobs.push((name, count));
    }
    Ok(jobs)
}

/// Reads the one line of a token or address file, in UTF-8 or the UTF-16 that Windows shells write.
pub fn read_line_file(path: &Path, what: &str) -> Result<String> {
    const LONGEST: usize = 16 << 10;
    let wrong = |fault: &str| {
        error!(
            InvalidArgument,
            "the {what} file {} {fault}",
            path.display()
        )
    };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LONGEST as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| wrong(&format!("cannot be read: {cause}")))?;
    if bytes.len() > LONGEST {
        return Err(wrong("is too long; it should hold one line"));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    match tidy(&text) {
        _ if is_malformed => Err(wrong("is not text")),
        "" => Err(wrong("is empty")),
        line if line.contains(['\n', '\r']) => Err(wrong("has several lines; it should hold one")),
        line if line.contains(char::is_control) => Err(wrong("holds control characters")),
        line => Ok(line.to_owned()),
    }
}

/// Bytes in lower-case hexadecimal.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A duration as a person would say it, to about three figures.
pub fn show_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..100 => format!("{}s", (duration.as_secs_f64() * 10.0).round() / 10.0),
        seconds @ 100..3600 if seconds % 60 == 0 => format!("{}m", seconds / 60),
        seconds @ 100..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        u64::MAX => "never".to_owned(),
        seconds => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// A size in binary units, to one decimal place.
pub fn show_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let amount = (bytes as f64 / 1024f64.powi(power as i32) * 10.0).round() / 10.0;
    format!(
        "{amount} {}",
        ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]
    )
}

/// `1 task` or `3 tasks`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        let cases = [
            ("500ms", 500),
            (" 10 S\r\n", 10_000),
            ("1.5", 1500),
            ("5M", 300_000),
            ("1m 30s", 90_000),
            (".5s", 500),
            ("0.001h", 3600),
            ("250 milliseconds", 250),
            ("2 HRS", 7_200_000),
        ];
        for (text, millis) in cases {
            assert_eq!(
                parse_duration(text).unwrap(),
                Duration::from_millis(millis),
                "{text}"
            );
        }
        assert_eq!(parse_duration("Never").unwrap(), Duration::MAX);
        for text in [
            "",
            "-1s",
            "ten",
            "5 parsecs",
            "1m30",
            "1 2",
            "1 2s",
            "18446744073709551615s 1000ms",
            "1e999",
            "1,5s",
            &"9".repeat(400),
        ] {
            assert!(
                parse_duration(text)
                    .unwrap_err()
                    .message()
                    .contains("not a duration"),
                "{text}"
            );
        }
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [
            ("64MiB", 64 << 20),
            (" 1.5 gib\n", 3 << 29),
            ("10MB", 10_000_000),
            ("7", 7),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "-1", "MiB", "3 bananas", "99999999999T"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn escapes_stay_text() {
        assert_eq!(
            Printable("a\x1b[2J\n\u{202e}é").to_string(),
            "a\\u{1b}[2J\\n\\u{202e}é"
        );
    }
}
