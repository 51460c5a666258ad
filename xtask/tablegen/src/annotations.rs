//! What a header cannot say. The format is described at the top of `input/cuda.txt`.

use anyhow::{Result, bail, ensure};
use std::cell::Cell;
use wildmatch::WildMatch;

/// One directive, for one of the names that its line lists.
pub struct Rule {
    directive: String,
    subject: String,
    pattern: WildMatch,
    pub head: String,
    pub settings: Vec<(String, String)>,
    used: Cell<bool>,
}

pub struct Annotations(Vec<Rule>);

impl Annotations {
    pub fn parse(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        // An indented line continues the one above.
        for line in text
            .replace("\n ", " ")
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
        {
            let mut words = line.split_whitespace();
            let directive = words.next().unwrap_or_default();
            let head = match directive {
                "class" | "means" | "choice" | "type" => words.next().unwrap_or_default(),
                "pointers" => "",
                _ => bail!("unknown directive in: {line}"),
            };
            let (settings, subjects): (Vec<_>, Vec<_>) = words.partition(|word| word.contains('='));
            let settings = settings.iter().filter_map(|setting| setting.split_once('='));
            let settings: Vec<_> =
                settings.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
            rules.extend(subjects.into_iter().map(|subject| Rule {
                directive: directive.to_owned(),
                subject: subject.to_owned(),
                pattern: WildMatch::new(subject),
                head: head.to_owned(),
                settings: settings.clone(),
                used: Cell::new(false),
            }));
        }
        Ok(Self(rules))
    }

    /// The first rule about `subject`.
    pub fn find(&self, directive: &str, subject: &str) -> Option<&Rule> {
        self.about(directive, subject).next().inspect(|rule| rule.used.set(true))
    }

    /// How to read the pointer `name` of a function or struct.
    pub fn pointer(&self, owner: &str, name: &str) -> Option<&str> {
        self.about("pointers", owner).find_map(|rule| {
            let (_, how) =
                rule.settings.iter().find(|(key, _)| WildMatch::new(key).matches(name))?;
            rule.used.set(true);
            Some(how.as_str())
        })
    }

    fn about(&self, directive: &str, subject: &str) -> impl Iterator<Item = &Rule> {
        self.0
            .iter()
            .filter(move |rule| rule.directive == directive && rule.pattern.matches(subject))
    }

    /// A rule that applied to nothing is a misspelling.
    pub fn check_all_used(&self) -> Result<()> {
        let unused = self.0.iter().filter(|rule| !rule.used.get());
        let unused: Vec<_> =
            unused.map(|rule| format!("{} {}", rule.directive, rule.subject)).collect();
        ensure!(unused.is_empty(), "annotations that match nothing: {}", unused.join(", "));
        Ok(())
    }
}
