//! Takes what a call refers to while its thread is held, since a moment later it may be gone.

pub mod analysis;
pub mod compilers;
mod detail;
pub mod images;
pub mod jit_logs;
pub mod workers;

use super::attach::plan::Probed;
use super::collect::decode::{self, Record};
use super::lock;
use super::process::{environment, libraries};
use super::target::rights::{self, Lookup};
use super::target::{FileKey, Mapping, Target};
use super::vendor::amd::hiprtc_logs::HiprtcLogs;
use super::vendor::kernel_handles::MAX_SYMBOL_BYTES;
use super::vendor::nccl;
use super::vendor::nvidia::driver_log::DriverLog;
use crate::api::{Api, Layer, Meaning, Role, Vendor};
use crate::event::{Detail, Environment, Interpreted, LogSource, Origin, Value};
use crate::image::{self, Bytes, Extent, Kind, MAX_CODE_BYTES};
use compilers::Compilers;
use foldhash::{HashMap, HashSet};
use jit_logs::JitLogs;
use std::fs::File;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, Weak};
use tracer_common::Read;

/// A larger image in a read-only mapping stays in its file, so that healthy libraries cost nothing.
const ALWAYS_COPIED_BYTES: u64 = 1 << 20;
/// A file named in a call may be deleted or rewritten right after it, so more of those are copied.
const NAMED_FILE_COPIED_BYTES: u64 = 64 << 20;
const MAX_SEARCHED_FILES: usize = 64;
const MAX_SEARCHED_FILE_BYTES: u64 = 512 << 20;

#[derive(Default)]
pub struct Evidence {
    pub image: Option<Taken>,
    pub long_texts: Vec<(u16, Vec<u8>)>,
    pub logs: Vec<(LogSource, String)>,
    /// After a failed lookup: the files in which the program may keep images that it has not
    /// loaded.
    pub program_files: Vec<(String, Arc<File>)>,
    pub environment: Option<Environment>,
    pub detail: Option<Detail>,
    /// Those that NVRTC or nvJitLink was given.
    pub options: Vec<Value>,
}

impl Evidence {
    pub fn weight(&self) -> usize {
        let texts: usize = self.long_texts.iter().map(|(_, text)| text.len()).sum();
        let logs: usize = self.logs.iter().map(|(_, text)| text.len()).sum();
        let options = self.options.len() * compilers::MAX_OPTION_BYTES;
        size_of::<Self>() + texts + logs + options + self.image.as_ref().map_or(0, Taken::weight)
    }

    /// Adds what was taken at a call's return to what was taken at its entry.
    pub fn merge(&mut self, later: Self) {
        self.image = self.image.take().or(later.image);
        self.long_texts.extend(later.long_texts);
        self.logs.extend(later.logs);
        self.options.extend(later.options);
        self.program_files.extend(later.program_files);
        self.environment = self.environment.take().or(later.environment);
        self.detail = self.detail.take().or(later.detail);
    }
}

pub struct Taken {
    pub store: Store,
    pub origin: Option<Origin>,
    /// Text that runs into unreadable memory.
    pub unterminated: bool,
    /// Beyond what gputrace copies.
    pub cut: bool,
}

pub enum Store {
    Copied(Vec<u8>),
    InFile {
        file: Arc<File>,
        offset: u64,
        len: u64,
    },
    /// Why the named file could not be opened.
    Unopened(std::io::Error),
}

impl Taken {
    pub fn bytes(&self) -> Option<Bytes<'_>> {
        match &self.store {
            Store::Copied(bytes) => Some(bytes.into()),
            Store::InFile { file, offset, len } => Some(Bytes::new(&**file, *offset, *len)),
            Store::Unopened(_) => None,
        }
    }

    pub fn weight(&self) -> usize {
        if let Store::Copied(bytes) = &self.store { bytes.len() } else { 0 }
    }
}

/// Gathers evidence from one program, for several of its threads at once. No lock is kept while a
/// file that it names is read, since that can hang.
#[derive(Default)]
pub struct Gatherer {
    /// Reading a large process's mappings takes longer than most loads do.
    mappings: Mutex<Arc<Vec<Mapping>>>,
    logs: Mutex<Logs>,
    compilers: Mutex<Compilers>,
    /// The threads whose open call names a file that is to be read at its return.
    files_put_off: Mutex<HashSet<u32>>,
    /// For which APIs the environment has been read, and whether that was before `main`.
    initialised: Mutex<HashSet<(Api, bool)>>,
}

#[derive(Default)]
struct Logs {
    jit: JitLogs,
    hiprtc: HiprtcLogs,
    driver: DriverLog,
}

impl Logs {
    fn observe(&mut self, call: Interpreted, target: Target) -> Vec<(LogSource, String)> {
        let mut logs = self.jit.observe(call, target);
        logs.extend(self.hiprtc.observe(call, target).map(|text| (LogSource::Compiler, text)));
        if call.failed() && call.api.is_driver_of(Vendor::Nvidia) {
            let reasons = self.driver.of_latest_failure(target, &call.name);
            logs.extend(reasons.map(|text| (LogSource::Driver, text)));
        }
        logs
    }
}

/// One descriptor serves all the images of a library.
#[derive(Default)]
pub struct OpenFiles(Mutex<HashMap<FileKey, Weak<File>>>);

impl OpenFiles {
    fn share(&self, key: &FileKey, file: File) -> Arc<File> {
        let mut files = lock(&self.0);
        if let Some(open) = files.get(key).and_then(Weak::upgrade) {
            return open;
        }
        if files.len() == files.capacity() {
            files.retain(|_, file| file.strong_count() > 0);
        }
        let file = Arc::new(file);
        files.insert(key.clone(), Arc::downgrade(&file));
        file
    }
}

impl Gatherer {
    /// `at_entry` is how far to look for a file that a call names before the call has opened it.
    pub fn gather(
        &self,
        probed: &Probed,
        record: Record,
        files: &OpenFiles,
        at_entry: Lookup,
    ) -> Evidence {
        let target = Target(record.head.tid);
        let long_texts = long_texts(probed, record, target);
        let call = decode::call(probed, Record { long_texts: &long_texts, ..record }, 0);
        let call = Interpreted { call: &call, function: probed.function };
        let image = self.image(call, target, files, at_entry);
        if call.api.layer() == Layer::Compiler {
            let log = lock(&self.compilers).observe(call, probed, record, target);
            let is_entry = call.dur_ns.is_none();
            return Evidence {
                image,
                long_texts,
                logs: Vec::from_iter(log.map(|text| (LogSource::Compiler, text))),
                options: if is_entry { compilers::options(call, target) } else { Vec::new() },
                ..Evidence::default()
            };
        }
        let mut logs = lock(&self.logs).observe(call, target);
        if call.api.layer() == Layer::Collective && call.is_failure() {
            logs.extend(nccl::last_warning(target, call.api).map(|it| (LogSource::Collective, it)));
        }
        // Any call starts HIP, even one that is not traced and aborts.
        let is_before_main = call.meaning() == Meaning::RegisterBinary;
        let starts_driver = (call.meaning() == Meaning::Initialise
            || call.api.is_driver_of(Vendor::Amd))
            && lock(&self.initialised).insert((call.api, is_before_main));
        let lacks_kernel = call.meaning() == Meaning::LookUpKernel && call.failed();
        let program_files = if lacks_kernel { program_files(target, files) } else { Vec::new() };
        Evidence {
            image,
            long_texts,
            logs,
            program_files,
            detail: detail::read(call, target),
            environment: starts_driver.then(|| environment::read(target, call.api, call.pid, 0)),
            options: Vec::new(),
        }
    }

    /// The image that the call is given, at its entry, or that it has made, at its return.
    fn image(
        &self,
        call: Interpreted,
        target: Target,
        files: &OpenFiles,
        at_entry: Lookup,
    ) -> Option<Taken> {
        let has_returned = call.dur_ns.is_some();
        if let Some(address) = call.handle(Role::Image) {
            let is_valid = call.meaning().makes_image() == has_returned && !call.failed();
            let len = || call.bytes().or_else(|| lock(&self.compilers).output_bytes(call));
            return is_valid.then(|| self.image_in_memory(target, address, len(), files));
        }
        let path = call.text(Role::Path)?;
        let was_put_off = lock(&self.files_put_off).remove(&call.tid);
        if has_returned {
            return was_put_off.then(|| image_in_file(target, &path, Lookup::Full));
        }
        let taken = image_in_file(target, &path, at_entry);
        if matches!(&taken.store, Store::Unopened(error) if error.kind() == ErrorKind::WouldBlock) {
            lock(&self.files_put_off).insert(call.tid);
            return None;
        }
        Some(taken)
    }

    fn image_in_memory(
        &self,
        target: Target,
        address: u64,
        given_bytes: Option<u64>,
        files: &OpenFiles,
    ) -> Taken {
        let wrapped = image::unwrapped(Bytes::new(&target, address, u64::MAX));
        let (address, given_bytes) = wrapped.map_or((address, given_bytes), |inner| (inner, None));
        let memory = Bytes::new(&target, address, u64::MAX);
        let extent = given_bytes.map_or_else(|| image::extent(memory), Extent::Declared);
        let mut len = extent.bytes();

        let backing = self.backing(target, address, files);
        let origin = backing.as_ref().map(|(mapping, _)| Origin {
            path: mapping.file.path.clone(),
            offset: mapping.offset + (address - mapping.addresses.start),
        });
        if let (Some((mapping, file)), Some(Origin { offset, .. })) = (backing, &origin) {
            // The rest of a file's last page reads as zeroes, which are no part of the image.
            len = len.min(libraries::whole(&file).len().saturating_sub(*offset));
            if len > ALWAYS_COPIED_BYTES
                && !mapping.writable
                && len <= mapping.addresses.end - address
            {
                return Taken {
                    store: Store::InFile { file, offset: *offset, len },
                    origin,
                    unterminated: false,
                    cut: false,
                };
            }
        }
        let copied = without_final_nul(memory.read(0, len).into_owned());
        let cut = copied.len() as u64 == MAX_CODE_BYTES;
        Taken {
            store: Store::Copied(copied),
            origin,
            unterminated: matches!(extent, Extent::Unterminated(_)) && !cut,
            cut,
        }
    }

    /// The mapping at `address` and its file, if it has one.
    fn backing(
        &self,
        target: Target,
        address: u64,
        files: &OpenFiles,
    ) -> Option<(Mapping, Arc<File>)> {
        let open = |mappings: &[Mapping]| {
            let mapping = mappings.iter().find(|mapping| mapping.addresses.contains(&address))?;
            let file = target.open_mapped(mapping).ok()?;
            // A program that maps one image after another gets the same addresses each time.
            let is_current =
                std::os::unix::fs::MetadataExt::ino(&file.metadata().ok()?) == mapping.file.inode;
            Some((mapping.clone(), file, is_current && mapping.file.path.contains(".so")))
        };
        let remembered = lock(&self.mappings).clone();
        let (mapping, file, _) =
            open(&remembered).filter(|(.., is_library)| *is_library).or_else(|| {
                let mappings = Arc::new(target.mappings().ok()?);
                *lock(&self.mappings) = mappings.clone();
                open(&mappings)
            })?;
        let file = files.share(&mapping.file, file);
        Some((mapping, file))
    }
}

/// The executable, and those of its libraries that are not the system's.
fn program_files(target: Target, files: &OpenFiles) -> Vec<(String, Arc<File>)> {
    let executable = target.program();
    let is_own = |path: &str| {
        executable == std::path::Path::new(path)
            || !["/usr/lib", "/lib"].iter().any(|system| path.starts_with(system))
                && libraries::Role::of_name(path).is_none()
    };
    let mappings = target.mappings().unwrap_or_default();
    let own = mappings.iter().filter(|mapping| mapping.executable && is_own(&mapping.file.path));
    let opened =
        own.filter_map(|mapping| Some((&mapping.file, target.open_mapped_in_time(mapping).ok()?)));
    let small = opened
        .filter(|(_, file)| libraries::whole(file).len() <= MAX_SEARCHED_FILE_BYTES)
        .take(MAX_SEARCHED_FILES);
    small.map(|(key, file)| (key.path.clone(), files.share(key, file))).collect()
}

fn image_in_file(target: Target, named: &str, lookup: Lookup) -> Taken {
    let path = rights::resolve(target, named).unwrap_or_else(|_| named.into());
    let store = match rights::open_as(target, &path, lookup) {
        Ok(file) => match libraries::whole(&file) {
            bytes if bytes.len() <= NAMED_FILE_COPIED_BYTES => {
                Store::Copied(without_final_nul(bytes.all().into_owned()))
            }
            bytes => Store::InFile { len: bytes.len(), file: Arc::new(file), offset: 0 },
        },
        Err(error) => Store::Unopened(error),
    };
    let origin = Some(Origin { path: path.to_string_lossy().into_owned(), offset: 0 });
    Taken { store, origin, unterminated: false, cut: false }
}

/// So that PTX has the same hash whether or not its length was given with the NUL.
fn without_final_nul(mut bytes: Vec<u8>) -> Vec<u8> {
    if image::kind((&bytes).into()) == Kind::Ptx {
        bytes.truncate(bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1));
    }
    bytes
}

fn long_texts(probed: &Probed, record: Record, target: Target) -> Vec<(u16, Vec<u8>)> {
    let reads = (1..).zip(&probed.plan.reads[..probed.plan.entry_reads.into()]);
    let cut = reads.filter(|(span, read)| {
        read.kind == Read::TEXT && matches!(record.text(*span), Some((_, false)))
    });
    cut.filter_map(|(span, read)| {
        Some((span, target.string(record.number(read.pointer, 8)?, MAX_SYMBOL_BYTES)?))
    })
    .collect()
}
