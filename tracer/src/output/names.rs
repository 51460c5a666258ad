//! Kernel names, shortened so that each keeps the words that tell it from the others.

use crate::text::{self, Safe, readable};
use foldhash::HashMap;
use smol_str::SmolStr;
use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use unicode_width::UnicodeWidthStr;

const MAX_CHARS: usize = 2000;
const RUNNING_LABEL_CHARS: usize = 120;
/// An identifier this short, such as `unsigned` or `float`, says little.
const PLAIN_TYPE_BYTES: usize = 12;
const MAX_CACHED: usize = 1 << 14;
/// Names are forgotten when they outweigh those in use twice over, and by this much.
const SPARE_BYTES: usize = 16 << 20;
const NAME_BYTES: usize = 256;
/// Of symbols to demangle for one frame: a few milliseconds' worth.
const RATION_BYTES: usize = 96 << 10;
/// Taking in a new name uses up this much of the ration, though never all of it.
const INTAKE_BYTES: usize = 16;
const MAX_ADDRESSES: usize = 1 << 17;

/// A kernel's name. Demangling is slow, so it is put off until the name is shown.
#[derive(Default)]
pub struct Name {
    pub id: usize,
    pub symbol: Option<SmolStr>,
    /// Its place in alphabetical order, as of the latest labels.
    pub rank: Cell<usize>,
    short: OnceCell<String>,
    searchable: OnceCell<String>,
}

impl Name {
    /// The readable name, already safe to show.
    pub fn short(&self) -> &str {
        self.short.get_or_init(|| {
            let name = self.symbol.as_deref().map_or("(name not known)".into(), readable);
            Safe(&text::shortened(&name, MAX_CHARS)).to_string()
        })
    }

    /// The name and the symbol in lowercase, for filters.
    pub fn searchable(&self) -> &str {
        let symbol = self.symbol.as_deref().unwrap_or_default();
        self.searchable.get_or_init(|| format!("{} {symbol}", self.short()).to_lowercase())
    }
}

#[derive(Default)]
pub struct Names {
    by_symbol: HashMap<Option<SmolStr>, Rc<Name>>,
    /// Spares hashing long symbols at every frame. Each is held, so that its address is not reused.
    by_address: HashMap<*const u8, (SmolStr, Rc<Name>)>,
    unsorted: Vec<Rc<Name>>,
    /// How many have come since the latest ration.
    arrivals: usize,
    labels: Rc<Labels>,
    bytes: usize,
    /// What the first frame after they were last forgotten needed.
    needed_bytes: Option<usize>,
}

impl Names {
    /// Between frames: drops the names of processes that the model no longer has, with all others.
    pub fn forget_if_swollen(&mut self) {
        let needed_bytes = *self.needed_bytes.get_or_insert(self.bytes);
        if self.bytes > 2 * needed_bytes + SPARE_BYTES {
            *self = Self::default();
        }
    }

    pub fn get(&mut self, symbol: Option<&SmolStr>) -> Rc<Name> {
        let Some(long) = symbol.filter(|symbol| symbol.is_heap_allocated()) else {
            return self.intern(symbol);
        };
        if let Some((_, name)) = self.by_address.get(&long.as_ptr()) {
            return name.clone();
        }
        if self.by_address.len() >= MAX_ADDRESSES {
            self.by_address.clear();
        }
        let name = self.intern(symbol);
        self.bytes += long.len();
        self.by_address.insert(long.as_ptr(), (long.clone(), name.clone()));
        name
    }

    fn intern(&mut self, symbol: Option<&SmolStr>) -> Rc<Name> {
        let id = self.by_symbol.len();
        let name = self.by_symbol.entry(symbol.cloned()).or_insert_with_key(|symbol| {
            let rank = Cell::new(usize::MAX);
            let name = Rc::new(Name { id, symbol: symbol.clone(), rank, ..Name::default() });
            self.bytes += NAME_BYTES;
            self.arrivals += 1;
            self.unsorted.push(name.clone());
            name
        });
        name.clone()
    }

    /// The labels of all the names so far.
    pub fn labels(&mut self) -> Rc<Labels> {
        self.sort_in(self.unsorted.len())
    }

    /// The same for a screen, which cannot wait for thousands of new names to be demangled. Each
    /// call takes in a few more, and prepares them for filters. The rest rank last meanwhile.
    pub fn rationed_labels(&mut self) -> Rc<Labels> {
        let intake_bytes = std::mem::take(&mut self.arrivals) * INTAKE_BYTES;
        let mut bytes = intake_bytes.min(RATION_BYTES - 1);
        let ration = self.unsorted.iter().take_while(|name| {
            let fits = bytes < RATION_BYTES;
            bytes += NAME_BYTES + name.symbol.as_deref().map_or(0, str::len);
            fits
        });
        let count = ration.inspect(|name| _ = name.searchable()).count();
        self.sort_in(count)
    }

    pub fn are_all_sorted(&self) -> bool {
        self.unsorted.is_empty()
    }

    /// Adds the first `count` unsorted names to the labels.
    fn sort_in(&mut self, count: usize) -> Rc<Labels> {
        if count > 0 {
            let mut new: Vec<_> = self.unsorted.drain(..count).collect();
            new.sort_by(|a, b| a.short().cmp(b.short()));
            self.labels = Rc::new(self.labels.with(new));
        }
        self.labels.clone()
    }
}

/// Names kernels as they come, for output that cannot wait to see them all.
#[derive(Default)]
pub struct RunningLabels {
    by_symbol: HashMap<SmolStr, SmolStr>,
    /// How many symbols have been given each label.
    uses: HashMap<String, usize>,
    bytes: usize,
}

impl RunningLabels {
    /// A label that is safe to show. If an earlier kernel has the same, a number is added.
    pub fn get(&mut self, symbol: &SmolStr) -> SmolStr {
        if let Some(label) = self.by_symbol.get(symbol) {
            return label.clone();
        }
        if self.bytes > SPARE_BYTES {
            *self = Self::default();
        }
        let name = text::shortened(&readable(symbol), RUNNING_LABEL_CHARS);
        let name = Safe(&name).to_string();
        let uses = self.uses.entry(name.clone()).or_default();
        *uses += 1;
        let label = SmolStr::from(if *uses == 1 { name } else { format!("{name} #{uses}") });
        self.bytes += NAME_BYTES + symbol.len() + 2 * label.len();
        self.by_symbol.insert(symbol.clone(), label.clone());
        label
    }
}

/// Fits a set of names to a width, so that they still differ.
#[derive(Default)]
pub struct Labels {
    sorted: Vec<Rc<Name>>,
    /// How many leading bytes each has in common with the next.
    shared: Vec<usize>,
    /// By width and label: whose it is.
    given: RefCell<HashMap<(usize, String), usize>>,
}

impl Labels {
    /// These names and the `new` ones, which are in order. Only new neighbours are compared.
    fn with(&self, new: Vec<Rc<Name>>) -> Self {
        let mut sorted = Vec::with_capacity(self.sorted.len() + new.len());
        let mut rest = &self.sorted[..];
        for name in new {
            let before;
            (before, rest) = rest.split_at(rest.partition_point(|it| it.short() <= name.short()));
            sorted.extend_from_slice(before);
            sorted.push(name);
        }
        sorted.extend_from_slice(rest);

        let shared = sorted.windows(2).map(|pair| match self.shared.get(pair[0].rank.get()) {
            Some(known) if pair[1].rank.get() == pair[0].rank.get() + 1 => *known,
            _ => {
                let bytes = pair[0].short().bytes().zip(pair[1].short().bytes());
                bytes.take_while(|(a, b)| a == b).count()
            }
        });
        let shared = shared.collect();
        sorted.iter().enumerate().for_each(|(rank, name)| name.rank.set(rank));
        Self { sorted, shared, ..Self::default() }
    }

    /// No two names get the same label: where words do not suffice, a number is added.
    pub fn fit(&self, name: &Name, width: usize) -> String {
        let forks = if name.short().width() > width { self.forks(name) } else { Vec::new() };
        let label = abridged(name.short(), &forks, width);
        let mut given = self.given.borrow_mut();
        if given.len() > MAX_CACHED {
            given.clear();
        }
        if *given.entry((width, label.clone())).or_insert(name.id) == name.id {
            return label;
        }
        let number = format!(" #{}", name.id + 1);
        abridged(name.short(), &forks, width.saturating_sub(number.len())) + &number
    }

    /// The places in `name` at which some other name parts from it, in order.
    fn forks(&self, name: &Name) -> Vec<usize> {
        fn descents<'a>(shared: impl Iterator<Item = &'a usize>) -> impl Iterator<Item = usize> {
            let mut least = usize::MAX;
            shared.copied().filter(move |count| {
                let is_less = *count < least;
                least = least.min(*count);
                is_less
            })
        }
        let place = self.sorted.partition_point(|other| other.short() < name.short());
        let (before, after) = self.shared.split_at(place.min(self.shared.len()));
        let mut forks: Vec<_> =
            descents(before.iter().rev()).chain(descents(after.iter())).collect();
        forks.sort_unstable();
        forks
    }
}

/// Keeps the first word and those at the forks. Then, as far as they fit: the rest of the template
/// arguments at the forks, the first argument that is more than a plain type, and the beginning.
fn abridged(name: &str, forks: &[usize], width: usize) -> String {
    if name.width() <= width {
        return name.into();
    }
    let words = words(name);
    let word_at = |byte: &usize| words.partition_point(|(start, _)| start <= byte) - 1;
    let mut kept = Kept { words: &words, marks: vec![false; words.len()], used: 1, width };
    if !kept.add(0) {
        return text::clipped(name, width);
    }
    let at_forks: Vec<usize> = forks.iter().map(word_at).collect();
    for word in &at_forks {
        kept.add(*word);
    }
    // A variant in square brackets follows the operation, which the beginning then has.
    let arguments = name.find('<').filter(|_| !name.ends_with(']'));
    if let Some(arguments) = arguments.map(|open| word_at(&open)) {
        kept.add(arguments);
        let is_telling = |word: &usize| {
            kept.identifier(*word).map(|it| words[it].1.len()).sum::<usize>() > PLAIN_TYPE_BYTES
        };
        let telling = (arguments..words.len()).find(is_telling);
        for word in at_forks.into_iter().filter(|word| *word >= arguments).chain(telling) {
            kept.add_while_they_fit(kept.identifier(word));
        }
    }
    kept.add_while_they_fit(0..words.len());
    kept.text()
}

/// The words of a name, each with its offset and with the punctuation that follows it.
fn words(name: &str) -> Vec<(usize, &str)> {
    let mut starts = vec![0];
    let pairs = name.chars().zip(name.char_indices().skip(1));
    let is_start = |last: char, c: char| c.is_alphanumeric() && !last.is_alphanumeric();
    starts.extend(pairs.filter(|(last, (_, c))| is_start(*last, *c)).map(|(_, (at, _))| at));
    // The bracket goes with the first argument, so that it is kept with it.
    if let Some(open) = name.find('<').filter(|open| *open > 0) {
        starts.iter_mut().filter(|start| **start == open + 1).for_each(|start| *start = open);
    }
    starts.push(name.len());
    starts.windows(2).map(|ends| (ends[0], &name[ends[0]..ends[1]])).collect()
}

struct Kept<'a> {
    words: &'a [(usize, &'a str)],
    marks: Vec<bool>,
    /// The width of the kept words, with one column for each gap.
    used: usize,
    width: usize,
}

impl<'a> Kept<'a> {
    /// The words from `first` to the end of the identifier that it is in.
    fn identifier(&self, first: usize) -> impl Iterator<Item = usize> + use<'a> {
        let words = self.words;
        (first..words.len())
            .take_while(move |word| *word == first || words[word - 1].1.ends_with('_'))
    }

    /// Keeps the word if it fits. Returns whether it is now kept.
    fn add(&mut self, word: usize) -> bool {
        let is_gap = |index: usize| usize::from(self.marks.get(index) == Some(&false));
        let gaps = word.checked_sub(1).map_or(0, is_gap) + is_gap(word + 1);
        let used = self.used + self.words[word].1.width() + gaps - 1;
        if !self.marks[word] && used <= self.width {
            self.marks[word] = true;
            self.used = used;
        }
        self.marks[word]
    }

    fn add_while_they_fit(&mut self, words: impl Iterator<Item = usize>) {
        for word in words {
            if !self.add(word) {
                return;
            }
        }
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for ((_, word), is_kept) in self.words.iter().zip(&self.marks) {
            if *is_kept {
                text += word;
            } else if !text.ends_with('…') {
                text = format!("{}…", text.strip_suffix('_').unwrap_or(&text));
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(symbols: &[&str], width: usize) -> Vec<String> {
        let mut names = Names::default();
        let all: Vec<_> = symbols.iter().map(|it| names.get(Some(&(*it).into()))).collect();
        all.iter().map(|name| names.labels().fit(name, width)).collect()
    }

    #[test]
    fn the_words_that_differ_are_kept() {
        let symbols = [
            "sm90_xmma_fprop_implicit_gemm_tile128_execute_k_on_cudnn",
            "sm90_xmma_fprop_implicit_gemm_tile128_execute_k_off_cudnn",
            "sm90_xmma_wgrad_implicit_gemm_tile256_execute_k_off_cudnn",
        ];
        let expected =
            ["sm90_xmma_fprop…on…", "sm90_xmma_fprop…off…", "sm90_xmma_wgrad…"].map(String::from);
        assert_eq!(labels(&symbols, 22), expected);
    }

    #[test]
    fn names_taken_in_by_rations_end_up_as_if_all_had_come_at_once() {
        let symbols: Vec<SmolStr> = (0..1000)
            .map(|n| format!("fused_{}_kernel_{}", n * 37 % 11, n * 7919 % 1000).into())
            .collect();
        let [mut rationed, mut at_once] = [(); 2].map(|()| Names::default());
        for symbol in &symbols {
            rationed.get(Some(symbol));
            at_once.get(Some(symbol));
        }
        assert!(rationed.rationed_labels().sorted.len() < symbols.len() / 2);
        while !rationed.are_all_sorted() {
            rationed.rationed_labels();
        }
        let [rationed, at_once] = [rationed, at_once].map(|mut names| {
            let labels = names.labels();
            assert!(labels.sorted.is_sorted_by_key(|name| name.short().to_owned()));
            let order = Vec::from_iter(labels.sorted.iter().map(|it| (it.id, it.rank.get())));
            (order, labels.shared.clone())
        });
        assert_eq!(rationed, at_once);
    }

    #[test]
    fn overloads_are_numbered() {
        assert_eq!(labels(&["_Z4axpyPfi", "_Z4axpyPdi"], 20), ["axpy", "axpy #2"]);
        let mut running = RunningLabels::default();
        let seen = ["_Z4axpyPfi", "_Z4axpyPdi", "_Z4axpyPfi"].map(|it| running.get(&it.into()));
        assert_eq!(seen, ["axpy", "axpy #2", "axpy"]);
    }
}
