//! Text for people: sizes, durations, kernel names, and making a target's strings harmless.

mod readable;

pub use readable::{readable, simplified};

use cpp_demangle::{DemangleOptions, Symbol};
use std::fmt::{self, Write};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// A mangled name can expand exponentially.
const MAX_DEMANGLED_BYTES: usize = 64 << 10;

/// Whether a terminal would act on `c` instead of showing it.
pub fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Shows untrusted text on one line, with whatever a terminal would act on escaped.
pub struct Safe<'a>(pub &'a str);

impl fmt::Display for Safe<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if is_unsafe(c) { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

pub fn bytes(count: u64) -> String {
    humansize::format_size(count, humansize::BINARY.decimal_places(1))
}

/// A size that is never rounded, for where one byte decides.
pub fn exact_bytes(count: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| count > 0 && count.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{} {unit}", count >> shift),
        None => counted(count, "byte"),
    }
}

pub fn duration(ns: u64) -> String {
    let duration = std::time::Duration::from_nanos(ns);
    if ns < 1000 { format!("{duration:?}") } else { format!("{duration:.1?}") }
}

/// "1 call", "2 calls".
pub fn counted(count: u64, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with("ch") || noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}

/// At most `width` characters, with the middle left out if need be.
pub fn shortened(text: &str, width: usize) -> String {
    let excess = text.chars().count().saturating_sub(width);
    if excess == 0 {
        return text.to_owned();
    }
    let head = width * 2 / 3;
    text.chars().take(head).chain(['…']).chain(text.chars().skip(head + excess + 1)).collect()
}

/// Such as "1,200".
pub fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.005 { "<1%".into() } else { format!("{:.0}%", share * 100.0) }
}

pub fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// The longest beginning that fits in `width` columns.
fn beginning(text: &str, width: usize) -> &str {
    let mut used = 0;
    let beyond = text.char_indices().find(|(_, c)| {
        used += c.width().unwrap_or(0);
        used > width
    });
    beyond.map_or(text, |(end, _)| &text[..end])
}

/// At most `width` columns, with the end left out if need be.
pub fn clipped(text: &str, width: usize) -> String {
    if text.width() <= width {
        text.into()
    } else {
        format!("{}…", beginning(text, width.max(1) - 1))
    }
}

/// Breaks safe text after spaces where it can.
pub fn wrapped(mut text: &str, width: usize) -> Vec<&str> {
    let mut lines = Vec::new();
    loop {
        let fitting = beginning(text, width.max(2));
        if fitting.len() == text.len() || fitting.is_empty() {
            lines.push(text);
            return lines;
        }
        let space = fitting.rfind(' ').filter(|space| *space >= fitting.len() / 2);
        let (line, rest) = text.split_at(space.map_or(fitting.len(), |space| space + 1));
        lines.push(line);
        text = rest;
    }
}

/// The full C++ name, or the symbol itself if it is not one.
pub fn demangled(symbol: &str) -> String {
    demangle(symbol, DemangleOptions::new())
}

/// What nvcc puts before the name of a kernel template, to name the host's function that launches it.
pub const KERNEL_WRAPPER: &str = "__wrapper__device_stub_";

/// The C++ name without its return type and parameters.
pub fn demangled_name(symbol: &str) -> String {
    demangle(symbol, DemangleOptions::new().no_params().no_return_type())
}

/// A name for tables: without namespaces, return type and parameters. Template arguments stay,
/// since they are what tells most kernels apart.
pub fn short_name(symbol: &str) -> String {
    unqualified(&demangled_name(symbol))
}

/// The same for a name that is already demangled.
pub fn unqualified(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "").replace(" >", ">");
    let mut short = String::new();
    for piece in name.split_inclusive("::") {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        short += piece.strip_suffix("::").map_or(piece, |qualifier| {
            if qualifier.ends_with(is_word) { qualifier.trim_end_matches(is_word) } else { piece }
        });
    }
    ["(unsigned long)", "(unsigned int)", "(int)"].iter().fold(short, |short, cast| {
        short.replace(&format!("<{cast}"), "<").replace(&format!(" {cast}"), " ")
    })
}

/// Whether `symbol` is C++'s spelling of `name`, or the other way round, or both spell one name.
pub fn is_same_name(symbol: &str, name: &str) -> bool {
    let bare = |symbol: &str| {
        let name = demangled_name(symbol).replace("(anonymous namespace)", "");
        name.split(['<', '('])
            .next()
            .unwrap_or_default()
            .rsplit("::")
            .next()
            .unwrap_or_default()
            .to_owned()
    };
    let name = bare(name);
    symbol.contains(&name) && bare(symbol) == name
}

/// "a, b, c and 4 more".
pub fn listed(items: impl IntoIterator<Item = impl ToString>, limit: usize) -> String {
    let mut items = items.into_iter();
    let shown =
        items.by_ref().take(limit).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Whether a line of Clang's output is a message of its own, and not the source that it quotes.
pub fn is_message(line: &str) -> bool {
    let is_label = |(at, word): &(usize, &str)| {
        let after = line[at + word.len()..].trim_start();
        after.starts_with(": ") || after.starts_with('#') || *word == "ERROR"
    };
    let words = ["error", "ERROR", "warning", "fatal"];
    let labels = words.iter().flat_map(|word| line.match_indices(word)).filter(is_label);
    let Some((at, _)) = labels.min() else { return false };
    // NVIDIA's compilers write a place as `add.cu(3): ` or `ptxas add.ptx, line 3; `.
    let place = &line[..at];
    let file = place.rsplit_once("): ").and_then(|(place, _)| place.rsplit_once('('));
    let file = file.filter(|(_, number)| number.parse::<u32>().is_ok());
    let place = file.or_else(|| place.split_once(", line ")).map_or(place, |(file, _)| file);
    !place.starts_with(' ') && !place.contains(['"', '|', ';', '('])
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn demangle(symbol: &str, options: DemangleOptions) -> String {
    let mut name = Bounded(String::new());
    let demangled = symbol.starts_with("_Z")
        && Symbol::new(symbol)
            .is_ok_and(|parsed| parsed.structured_demangle(&mut name, &options).is_ok());
    if demangled { name.0 } else { symbol.to_owned() }
}

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_DEMANGLED_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

/// How a process ended, such as "killed by SIGSEGV".
pub fn ending(exit_status: Option<i32>, signal: Option<i32>) -> String {
    let name = |signal| {
        nix::sys::signal::Signal::try_from(signal)
            .map_or(format!("signal {signal}"), |it| it.to_string())
    };
    match (signal, exit_status) {
        (Some(signal), _) => format!("killed by {}", name(signal)),
        (_, Some(status)) => format!("exited with {status}"),
        _ => "exited".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_line_breaks_and_direction_marks_are_shown() {
        assert_eq!(
            Safe("a\x1b[2J\n\u{9b}\u{202e}é").to_string(),
            "a\\u{1b}[2J\\n\\u{9b}\\u{202e}é"
        );
    }

    #[test]
    fn only_cpp_symbols_are_demangled() {
        assert_eq!(demangled("_Z4axpyPfi"), "axpy(float*, int)");
        assert_eq!(demangled_name("_Z4fillIfEvPT_"), "fill<float>");
        assert_eq!(short_name("_ZN2at6native4fillINS0_3AddELm2EEEvv"), "fill<Add, 2>");
        assert_eq!(demangled("f"), "f");
        assert_eq!(demangled("_Z99"), "_Z99");
    }

    #[test]
    fn shortening_keeps_both_ends() {
        assert_eq!(shortened("abcdefghijkl", 9), "abcdef…kl");
        assert_eq!(shortened("abc", 3), "abc");
    }

    #[test]
    fn wide_characters_count_twice() {
        assert_eq!(wrapped("one two 核函数核函数", 8), ["one two ", "核函数核", "函数"]);
        assert_eq!(clipped("核函数", 4), "核…");
    }
}
