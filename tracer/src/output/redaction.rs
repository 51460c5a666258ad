//! Makes events fit for a stranger, so that they still give the same findings.

use crate::api::Api;
use crate::api::{Layer, Meaning, Role};
use crate::diagnose::{FULL_SHM, tells_of_full_shm};
use crate::event::{Call, Event, Fields, Frame, ImagePolicy, LogSource, Origin, Value};
use crate::image::Architecture;
use crate::text::{file_name, is_message};
use indexmap::IndexSet;
use sha2::{Digest, Sha256};
use std::sync::Arc;

/// Names that rules go by, and that say nothing of the user.
const PUBLIC_FOLDERS: [&str; 7] = ["", ".", "..", "stubs", "compat", "lib", "lib64"];
/// The traced libraries' names are public too.
const PUBLIC_FILES: [&str; 1] = ["libcudadevrt"];
const PUBLIC_ENDINGS: [&str; 10] =
    ["ptx", "cubin", "fatbin", "a", "o", "so", "cu", "co", "hsaco", "py"];

/// Programs that were built on Windows carry its paths.
const SEPARATORS: [char; 2] = ['/', '\\'];
/// The most spaces that a folder's name in an unquoted path is taken to have.
const MAX_SPACES_IN_FOLDER: usize = 4;

/// Equal names get equal stand-ins, since rules compare them.
#[derive(Default)]
pub struct Redactor {
    folders: IndexSet<String>,
    stems: IndexSet<String>,
    ids: IndexSet<String>,
}

impl Redactor {
    /// `None` for an event that is left out.
    pub fn redact(&mut self, mut event: Event) -> Option<Event> {
        match &mut event {
            Event::Start(start) => {
                start.host = None;
                start.options.images = ImagePolicy::None;
                // A kernel's local version can name its owner.
                start.kernel.truncate(
                    start
                        .kernel
                        .find(|c: char| !c.is_ascii_digit() && c != '.')
                        .unwrap_or(start.kernel.len()),
                );
            }
            Event::Process(process) => {
                process.command = process
                    .command
                    .as_ref()
                    .and_then(|command| Some(vec![self.path(file_name(command.first()?))]));
                process.container = process.container.as_ref().map(|id| self.id(id));
                process.pod = process.pod.as_ref().map(|name| self.id(name));
            }
            Event::Library(library) => library.path = self.path(&library.path),
            Event::NoLibrary(missing) => missing.name = self.path(&missing.name),
            Event::Environment(environment) => {
                environment.variables.remove("CUDA_CACHE_PATH");
                let may_have_ids =
                    |(name, _): &(&String, &mut String)| !name.ends_with("ALLOC_CONF");
                for (_, value) in environment.variables.iter_mut().filter(may_have_ids) {
                    let entries = value.split(',').map(|it| {
                        if it.len() > 12 { format!("GPU-{}", self.id(it)) } else { self.prose(it) }
                    });
                    *value = entries.collect::<Vec<_>>().join(",");
                }
            }
            Event::Device(device) => {
                device.uuid = device.uuid.as_ref().map(|uuid| format!("GPU-{}", self.id(uuid)))
            }
            Event::Image(image) => {
                image.data = None;
                self.origin(&mut image.origin);
            }
            Event::Search(search) => {
                search.hits.iter_mut().for_each(|hit| self.origin(&mut hit.origin))
            }
            // Clang quotes the source beneath each message.
            Event::Log(log) if log.source == LogSource::Compiler => {
                let messages = log.text.lines().filter(|line| is_message(line));
                log.text = self.prose(&messages.collect::<Vec<_>>().join("\n"));
            }
            // NCCL's warnings name its peers' hosts and addresses.
            Event::Log(log) if log.source == LogSource::Collective => {
                let is_cause = tells_of_full_shm(&log.text);
                log.text = if is_cause { FULL_SHM.join(": ") } else { "(removed)".into() };
            }
            Event::Log(log) => log.text = self.prose(&log.text),
            Event::IdleSample(_) | Event::Communicator(_) => {}
            Event::Detail(_) | Event::KernelArguments(_) | Event::Fault(_) => {}
            Event::Snapshot(snapshot) => {
                snapshot.threads.iter_mut().for_each(|thread| thread.name = None)
            }
            Event::Stack(stack) => stack.frames = self.frames(&stack.frames),
            Event::Notice(notice) => notice.message = self.prose(&notice.message),
            Event::Call(call) | Event::Open(call) => self.call(call),
            Event::GpuTime(window) => {
                window.failure = window.failure.as_ref().map(|failure| self.prose(failure))
            }
            Event::Driver(_)
            | Event::Sample(_)
            | Event::Counters(_)
            | Event::Xid(_)
            | Event::Lost(_)
            | Event::Dropped(_)
            | Event::End(_) => {}
            // It holds paths and commands.
            Event::State(_) => return None,
            // A replay concludes afresh, and what is not understood cannot be vouched for.
            Event::Alert(_) | Event::Finding(_) | Event::Diagnostic { .. } | Event::Unknown => {
                return None;
            }
        }
        Some(event)
    }

    fn call(&mut self, call: &mut Call) {
        let Some(function) = call.interpret().function else {
            return call.args = Fields::default();
        };
        let has = |role, name: &str| function.paths(role).any(|path| path == name);
        for (name, value) in Arc::make_mut(&mut call.args.0) {
            if let Value::List(options) = value
                && has(Role::Options, name)
                && call.api.layer() == Layer::Compiler
            {
                options.iter_mut().for_each(redact_option);
                continue;
            }
            let Value::Text(text) = value else {
                self.nested(value);
                continue;
            };
            let is_file = has(Role::Path, name)
                || has(Role::Name, name)
                    && matches!(function.meaning, Meaning::AddLinkInput | Meaning::CreateLink);
            let is_symbol = has(Role::Name, name)
                || ["CU", "cuda", "hip", "nccl", "NVJITLINK"].iter().any(|it| text.starts_with(it));
            *text = match function.meaning {
                Meaning::GetDeviceUuid => self.id(text),
                // It holds a host's address, and must stay equal across the ranks' recordings.
                Meaning::CreateCommunicator => hex::encode(Sha256::digest(text.as_bytes())),
                Meaning::GetDeviceName => continue,
                _ if is_file || !is_symbol || text.contains(SEPARATORS) => self.path(text),
                _ => continue,
            }
            .into();
        }
    }

    /// Redacts the paths in a struct or an array, and drops a device's UUID.
    fn nested(&mut self, value: &mut Value) {
        match value {
            Value::Text(text) if text.contains(SEPARATORS) => *text = self.path(text).into(),
            Value::List(items) => items.iter_mut().for_each(|item| self.nested(item)),
            Value::Fields(fields) => {
                let fields = Arc::make_mut(&mut fields.0);
                fields.retain(|(name, _)| name != "uuid");
                fields.iter_mut().for_each(|(_, field)| self.nested(field));
            }
            _ => {}
        }
    }

    /// Keeps only the leading frames: without their paths, the others would pass for the user's.
    fn frames(&mut self, frames: &[Arc<Frame>]) -> Vec<Arc<Frame>> {
        let mut redact = |frame: &Frame| {
            let [file, library] = [&frame.file, &frame.library]
                .map(|path| path.as_deref().map(|path| self.path(path)));
            Arc::new(Frame { file, library, ..frame.clone() })
        };
        super::sites::folded(frames).0.into_iter().map(&mut redact).collect()
    }

    fn origin(&mut self, origin: &mut Option<Origin>) {
        origin.iter_mut().for_each(|origin| origin.path = self.path(&origin.path));
    }

    fn id(&mut self, id: &str) -> String {
        format!(
            "{:032x}",
            self.ids.insert_full(id.trim_start_matches("GPU-").replace('-', "")).0 + 1
        )
    }

    fn path(&mut self, path: &str) -> String {
        let (folders, name) = path
            .rsplit_once(SEPARATORS)
            .map_or((None, path), |(folders, name)| (Some(folders), name));
        let folders = folders.into_iter().flat_map(|folders| folders.split(SEPARATORS));
        let mut folder = |name: &str| match PUBLIC_FOLDERS.contains(&name) {
            true => format!("{name}/"),
            false => format!("folder{}/", self.folders.insert_full(name.into()).0 + 1),
        };
        let mut redacted: String = folders.map(&mut folder).collect();
        let (stem, endings) = name.split_once('.').unwrap_or((name, ""));
        let is_public = PUBLIC_FILES.contains(&stem) || Api::of_file_stem(stem).is_some();
        redacted += &match is_public || stem.is_empty() {
            true => stem.to_owned(),
            false => format!("file{}", self.stems.insert_full(stem.into()).0 + 1),
        };
        let is_public = |ending: &&str| {
            PUBLIC_ENDINGS.contains(ending) || ending.len() < 4 && ending.parse::<u16>().is_ok()
        };
        endings
            .split('.')
            .filter(is_public)
            .fold(redacted, |redacted, ending| format!("{redacted}.{ending}"))
    }

    /// The linker quotes the names of its inputs, which can hold spaces and need no ending.
    fn prose(&mut self, text: &str) -> String {
        let pieces: Vec<&str> = text.split('\'').collect();
        let redact = |(index, piece): (usize, &&str)| {
            let lead = pieces[..index].last().filter(|_| index + 1 < pieces.len());
            let is_input = lead.is_some_and(|lead| {
                lead.ends_with(" in ") || lead.ends_with(' ') && piece.contains(SEPARATORS)
            });
            if is_input { self.path(piece) } else { self.words(piece) }
        };
        pieces.iter().enumerate().map(redact).collect::<Vec<_>>().join("'")
    }

    /// Redacts the words of a text that are paths, or parts of paths that are known.
    fn words(&mut self, text: &str) -> String {
        let mut redacted = String::new();
        let mut rest = text;
        while !rest.is_empty() {
            let (word, after) = rest.split_at(word_len(rest));
            let is_file = word.split_once('.').is_some_and(|(stem, _)| self.stems.contains(stem));
            if is_file || word.len() > 1 && word.contains(SEPARATORS) {
                redacted += &self.path(word);
            } else {
                redacted += word;
            }
            let mut after = after.chars();
            redacted.extend(after.next());
            rest = after.as_str();
        }
        redacted
    }
}

/// Keeps a compiler's target and the names of its other options, but none of their values.
fn redact_option(option: &mut Value) {
    let Value::Text(text) = option else { return };
    let (name, value) = text.split_once(['=', ' ']).unwrap_or((text, ""));
    let is_target = |word: &str| word.parse::<Architecture>().is_ok();
    let is_name = name.starts_with('-') && !name.contains(SEPARATORS);
    *text = match ["-D", "-U", "-I", "-L"].into_iter().find(|start| name.starts_with(start)) {
        Some(start) => format!("{start}…").into(),
        None if is_target(text) || is_name && (value.is_empty() || is_target(value)) => return,
        None if is_name => format!("{name}=…").into(),
        None => "…".into(),
    };
}

fn is_break(c: char) -> bool {
    c.is_whitespace() || "'\"`,;:()".contains(c)
}

/// The length of the word that `text` starts with. A path runs on over the spaces in its folders.
fn word_len(text: &str) -> usize {
    let end_of_word = |from: usize| text[from..].find(is_break).map_or(text.len(), |at| from + at);
    let mut len = end_of_word(0);
    while let Some((_, last_name)) = text[..len].rsplit_once(SEPARATORS)
        && !last_name.is_empty()
        && !last_name.contains('.')
        && let Some(rest_of_folder) = rest_of_folder(&text[len..])
    {
        len = end_of_word(len + rest_of_folder);
    }
    len
}

/// The distance to the next separator, if `text` is the end of a name such as `My (old) work`.
fn rest_of_folder(text: &str) -> Option<usize> {
    const MAX_NAME_CHARACTERS: usize = 255;
    let ends_name = |c: char| SEPARATORS.contains(&c) || is_break(c) && !" ()".contains(c);
    let (len, ending) = text.char_indices().take(MAX_NAME_CHARACTERS).find(|it| ends_name(it.1))?;
    let name = &text[..len];
    // After a space, a separator starts another path.
    let is_name = !name.ends_with([' ', '(']) && name.matches(' ').count() <= MAX_SPACES_IN_FOLDER;
    (SEPARATORS.contains(&ending) && is_name).then_some(len)
}
