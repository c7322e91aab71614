//! Text for a terminal. Keys, paths and labels come from clients, so all output is escaped here.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tower_once::Doubt;

const LINE_WIDTH: usize = 80;

/// Spells out every character that is not printable, such as an escape or a change of direction.
pub fn printable(text: &str) -> String {
    // `escape_debug` would also escape these, and then a key could not be copied as it is shown.
    const PLAIN: [char; 3] = ['\\', '"', '\''];
    let escape = |part: &str| {
        let start = part.strip_suffix(PLAIN).unwrap_or(part);
        format!("{}{}", start.escape_debug(), &part[start.len()..])
    };
    text.split_inclusive(PLAIN).map(escape).collect()
}

/// Writes JSON in ASCII alone, since JSON lets some control characters through.
pub fn write_json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut line = String::new();
    for letter in serde_json::to_string(value)?.chars() {
        match letter {
            ' '..='~' => line.push(letter),
            _ => {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    // Writing to a string cannot fail.
                    let _ = write!(line, "\\u{unit:04x}");
                }
            }
        }
    }
    writeln!(out, "{line}")
}

/// Lines for a person to read.
#[derive(Default)]
pub struct Report(String);

impl Report {
    pub fn line(&mut self, text: impl Display) {
        self.0 += printable(&text.to_string()).trim_end();
        self.0.push('\n');
    }

    pub fn field(&mut self, name: &str, value: impl Display) {
        self.line(format_args!("{name:<14} {value}"));
    }

    /// Adds an empty line, and then `text` broken into lines.
    pub fn paragraph(&mut self, text: impl Display) {
        self.line("");
        let mut line = String::new();
        for word in text.to_string().split(' ') {
            if !line.is_empty() && line.len() + word.len() > LINE_WIDTH {
                self.line(std::mem::take(&mut line));
            }
            line.extend([word, " "]);
        }
        self.line(line);
    }

    /// Adds the fields that say which submit this is.
    pub fn submit(&mut self, doubt: &Doubt) {
        self.field("Submit", route(doubt));
        let fields = [("Key", doubt.key()), ("Label", doubt.label())];
        for (name, value) in fields.into_iter().chain([("Namespace", doubt.namespace())]) {
            if let Some(value) = value {
                self.field(name, value);
            }
        }
    }

    pub fn write_to(&self, mut out: impl Write) -> io::Result<()> {
        out.write_all(self.0.as_bytes())
    }
}

pub fn route(doubt: &Doubt) -> String {
    match doubt.method() {
        Some(method) => format!("{method} {}", doubt.path().unwrap_or("(a very long path)")),
        None if doubt.is_job() => "a job".to_owned(),
        None => "not known".to_owned(),
    }
}

/// A duration in its two largest units, such as `3h 12m`. Less than a second is `1s`.
pub fn span(duration: Duration) -> String {
    let total = duration.as_secs().saturating_add((duration.subsec_nanos() > 0).into());
    let parts = [
        (total / 86_400, "d"),
        (total / 3600 % 24, "h"),
        (total / 60 % 60, "m"),
        (total % 60, "s"),
    ];
    let largest = parts.iter().position(|(count, _)| *count > 0).unwrap_or(3);
    let shown = parts[largest..].iter().take(2).filter(|(count, _)| *count > 0 || total == 0);
    Vec::from_iter(shown.map(|(count, unit)| format!("{count}{unit}"))).join(" ")
}

/// A time in UTC. A damaged record can hold a time that has no such form.
pub fn moment(time: SystemTime) -> String {
    let mut text = String::new();
    let written = write!(text, "{}", humantime::format_rfc3339_seconds(time));
    written.map_or_else(|_| "an unknown time".to_owned(), |()| text)
}

/// A count with its noun, such as `1 doubt` or `2 doubts`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Quotes a word of a command that the operator may paste into a shell.
pub fn shell_word(word: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte);
    if !word.is_empty() && word.bytes().all(is_plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// The bytes as text, with `\xff` and the like for those that are not UTF-8.
pub fn from_bytes(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}
