//! Recognises the files worth probing, and finds where their functions are.

use super::{static_nccl, static_runtime};
use crate::api::{Api, Vendor};
use crate::capture::attach::placement;
use crate::capture::target::deadline::read_in_time;
use crate::capture::target::rights::Root;
use crate::capture::target::{Mapping, Target};
use crate::image::Bytes;
use anyhow::Context;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, ReadRef, StringTable, elf};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

pub const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// PyTorch's CUDA library has half as much.
const MAX_SEARCHED_NAME_BYTES: u64 = 128 << 20;
/// Of the names and the code that one search of a table looks at.
const MAX_SEARCHED_BYTES: u64 = 4 * MAX_SEARCHED_NAME_BYTES;
const MAX_NEEDED: usize = 256;
const HOST_MACHINE: u16 =
    if cfg!(target_arch = "x86_64") { elf::EM_X86_64 } else { elf::EM_AARCH64 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Gpu(Api),
    Loader,
    /// Probed to catch forks, where a child does not inherit probes.
    Libc,
    /// The runtime beneath HIP, and another file that links to it. Neither is probed.
    Hsa,
    HsaUser,
    /// A program that has the CUDA runtime linked in, with the symbols by which to probe that, and
    /// one without.
    StaticRuntime,
    HiddenRuntime,
}

impl Role {
    /// By the name of a file or its SONAME. Wheels add a hash: `libamdhip64-1f2e3d.so`.
    pub fn of_name(path: &str) -> Option<Self> {
        let name = path.rsplit('/').next()?;
        match name.split(['.', '-']).next()? {
            _ if !name.contains(".so") || name.contains("builtins") => None,
            "libhsa" if name.starts_with("libhsa-runtime") => Some(Self::Hsa),
            "ld" => Some(Self::Loader),
            "libc" if name.contains("musl") => Some(Self::Loader),
            "libc" => Some(Self::Libc),
            stem => Api::of_file_stem(stem).map(Self::Gpu),
        }
    }

    /// Only a driver makes a process a GPU process. Every PyTorch job maps NCCL.
    pub fn is_driver(self) -> bool {
        matches!(self, Self::Gpu(api) if api.is_driver())
    }

    pub fn of_file(path: &str, file: &File) -> Option<Self> {
        let by_tag = |tag| {
            dynamic_names(file, tag).into_iter().flatten().filter_map(|name| Self::of_name(&name))
        };
        let links_to = |wanted| by_tag(elf::DT_NEEDED).any(|role| role == wanted);
        Self::of_name(path)
            .or_else(|| by_tag(elf::DT_SONAME).next())
            .or_else(|| static_nccl::role(path, file, links_to))
            .or_else(|| links_to(Self::Hsa).then_some(Self::HsaUser))
    }

    pub fn of_program(path: &str, file: &File) -> Option<Self> {
        let shared_runtime = Vendor::Nvidia.runtime().map(Self::Gpu);
        let mut needed = dynamic_names(file, elf::DT_NEEDED).into_iter().flatten();
        if needed.any(|name| Self::of_name(&name) == shared_runtime) {
            return Self::of_file(path, file);
        }
        Self::of_file(path, file).or_else(|| static_runtime::role(file))
    }

    pub fn is_of_program(self) -> bool {
        matches!(self, Self::StaticRuntime | Self::HiddenRuntime)
    }
}

/// Opens the file behind a mapping if it has a role. A file system that hangs gives `TimedOut`.
pub fn open_with_role(
    thread: Target,
    mapping: &Mapping,
    role_of: fn(&str, &File) -> Option<Role>,
) -> io::Result<Option<(Role, File)>> {
    let own = mapping.clone();
    read_in_time(&mapping.file.device, move || {
        let file = thread.open_mapped(&own)?;
        Ok(role_of(&own.file.path, &file).map(|role| (role, file)))
    })
}

/// The GPU libraries that a program would find within the root of `target`.
pub fn installed(target: Target, folders: &[PathBuf]) -> impl Iterator<Item = (String, File)> {
    let names = || Api::all().flat_map(|api| api.descriptor().installed_as);
    let root = Root::of(target).ok();
    let open = move |path: &str| root.as_ref()?.open(path.as_ref()).ok();
    // Its paths are strings that end in NUL.
    let cache = open("/etc/ld.so.cache").map_or(Vec::new(), |file| whole(&file).all().into_owned());
    let cache = String::from_utf8_lossy(&cache);
    let cached = cache
        .split('\0')
        .filter(|it| it.starts_with('/') && Role::of_name(it).is_some_and(Role::is_driver));
    let folders = folders.iter().map(PathBuf::as_path).chain([Path::new("/opt/rocm/lib")]);
    let in_folders = folders
        .flat_map(|folder| names().map(|name| folder.join(name).to_string_lossy().into_owned()));
    let paths: Vec<String> = cached.map(str::to_owned).chain(in_folders).collect();
    paths.into_iter().filter_map(move |path| open(&path).map(|file| (path, file)))
}

/// From a name such as `libcuda.so.580.65.06`. A lone number is only the ABI's, as is the 1.1
/// of WSL's driver.
pub fn version(path: &str) -> Option<String> {
    let (name, version) = path.trim_end_matches(" (deleted)").rsplit_once(".so.")?;
    let is_wsl = name.ends_with("libcuda") && version.starts_with("1.");
    (version.contains('.') && !version.contains('/') && !is_wsl).then(|| version.to_owned())
}

/// Its major and minor number. If the path has no [`version`], the SONAME gives the first.
pub fn release(path: &str, file: &File) -> Option<(u32, u32)> {
    let soname = || dynamic_names(file, elf::DT_SONAME)?.pop();
    let version = version(path).or_else(|| Some(soname()?.rsplit_once(".so.")?.1.to_owned()))?;
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next().unwrap_or(Some(0)))
}

pub fn whole(file: &File) -> Bytes<'_> {
    Bytes::new(file, 0, file.metadata().map_or(0, |metadata| metadata.len()))
}

fn segments<'a>(
    data: impl ReadRef<'a>,
) -> Option<(&'a [elf::ProgramHeader64<Endianness>], Endianness)> {
    let header = elf::FileHeader64::<Endianness>::parse(data).ok()?;
    let endian = header.endian().ok().filter(|endian| header.e_machine(*endian) == HOST_MACHINE)?;
    Some((header.program_headers(endian, data).ok()?, endian))
}

fn file_offset(
    segments: &[elf::ProgramHeader64<Endianness>],
    endian: Endianness,
    address: u64,
) -> Option<u64> {
    segments.iter().filter(|segment| segment.p_type(endian) == elf::PT_LOAD).find_map(|segment| {
        let within = address
            .checked_sub(segment.p_vaddr(endian))
            .filter(|it| *it < segment.p_filesz(endian))?;
        segment.p_offset(endian).checked_add(within)
    })
}

/// Reads a few hundred bytes: this runs on every library of a process that is waiting.
fn dynamic_names(file: &File, tag: i64) -> Option<Vec<String>> {
    let bytes = whole(file);
    let cache = bytes.cached();
    let (segments, endian) = segments(&cache)?;
    let dynamic = segments.iter().find_map(|segment| segment.dynamic(endian, &cache).ok()?)?;
    let values = |tag| {
        dynamic
            .iter()
            .filter(move |entry| entry.d_tag(endian) == tag)
            .map(|entry| entry.d_val(endian))
    };
    let strings = file_offset(segments, endian, values(elf::DT_STRTAB).next()?)?;
    let name = |offset: u64| {
        let name = bytes.read(strings.saturating_add(offset), 256);
        String::from_utf8_lossy(name.split(|byte| *byte == 0).next().unwrap_or_default())
            .into_owned()
    };
    Some(values(tag).take(MAX_NEEDED).map(name).collect())
}

/// A file's program headers, which tie its addresses to its offsets.
#[derive(Default)]
pub struct Segments(Vec<elf::ProgramHeader64<Endianness>>, Endianness);

impl Segments {
    pub fn of(file: &File) -> Option<Self> {
        segments(&whole(file).cached()).map(|(segments, endian)| Self(segments.to_vec(), endian))
    }

    pub fn offset(&self, address: u64) -> Option<u64> {
        file_offset(&self.0, self.1, address)
    }

    pub fn address(&self, offset: u64) -> Option<u64> {
        self.0.iter().filter(|segment| segment.p_type(self.1) == elf::PT_LOAD).find_map(|segment| {
            let within = offset
                .checked_sub(segment.p_offset(self.1))
                .filter(|it| *it < segment.p_filesz(self.1))?;
            segment.p_vaddr(self.1).checked_add(within)
        })
    }

    /// The address, offset and length of `.eh_frame_hdr`.
    pub fn unwind_index(&self) -> Option<(u64, u64, u64)> {
        let index = self.0.iter().find(|segment| segment.p_type(self.1) == elf::PT_GNU_EH_FRAME)?;
        Some((index.p_vaddr(self.1), index.p_offset(self.1), index.p_filesz(self.1)))
    }
}

/// The loader that an executable asks for.
pub fn interpreter(file: &File) -> Option<String> {
    let cache = whole(file).cached();
    let (segments, endian) = segments(&cache)?;
    let path = segments.iter().find_map(|segment| segment.interpreter(endian, &cache).ok()?)?;
    Some(String::from_utf8_lossy(path).into_owned())
}

/// How far a file's addresses are moved, given the address at which its start is mapped.
pub fn load_bias(file: &File, mapped_at: u64) -> Option<u64> {
    let cache = whole(file).cached();
    let (segments, endian) = segments(&cache)?;
    let first = segments.iter().find(|segment| segment.p_type(endian) == elf::PT_LOAD)?;
    Some(mapped_at.wrapping_sub(first.p_vaddr(endian).wrapping_sub(first.p_offset(endian))))
}

/// The starts of the executable and of the libraries that are `wanted`, in the order in which the
/// loader would look in them. An executable that refers to a library's variable has the copy that
/// is used.
pub fn definers(
    thread: Target,
    mappings: &[Mapping],
    wanted: impl Fn(&Mapping) -> bool,
) -> impl Iterator<Item = &Mapping> {
    let executable = thread.program();
    let starts = || mappings.iter().filter(|mapping| mapping.offset == 0);
    let own = starts().find(|mapping| executable == Path::new(&mapping.file.path));
    own.into_iter().chain(starts().filter(move |mapping| wanted(mapping)))
}

/// The addresses in the process of those `names` that the file, which starts at `mapping`, exports.
pub fn addresses(thread: Target, mapping: &Mapping, names: &[&str]) -> Option<Vec<(String, u64)>> {
    let file = thread.open_mapped(mapping).ok()?;
    let bias = load_bias(&file, mapping.addresses.start)?;
    let exports = exports(&file, |name| names.contains(&name)).ok()?;
    Some(
        exports
            .into_iter()
            .map(|export| (export.name, bias.wrapping_add(export.address)))
            .collect(),
    )
}

pub struct Export {
    pub name: String,
    /// Of a function's first instruction in the file.
    pub offset: Option<u64>,
    /// Of the probe, or of the data.
    pub address: u64,
    pub bytes: u64,
    /// Where in the file to probe it; `None` for data.
    pub probe_offset: Option<u64>,
}

pub fn exports(file: &File, wanted: impl Fn(&str) -> bool) -> anyhow::Result<Vec<Export>> {
    symbols(file, elf::SHT_DYNSYM, wanted)
}

/// Those of the table that `strip` removes.
pub fn internal_symbols(file: &File, wanted: impl Fn(&str) -> bool) -> anyhow::Result<Vec<Export>> {
    symbols(file, elf::SHT_SYMTAB, wanted)
}

/// Whether that table has `name`. A thread may be waiting for the answer, so it is no if the table
/// is very large.
pub fn defines_internally(file: &File, name: &str) -> bool {
    let names = section(file, b".strtab").filter(|(_, len)| *len <= MAX_SEARCHED_NAME_BYTES);
    // This is quick, but the name may be the end of a longer one, or undefined.
    let is_spelt = names.is_some_and(|(start, len)| {
        let names = whole(file).read(start, len);
        memchr::memmem::find(&names, format!("{name}\0").as_bytes()).is_some()
    });
    is_spelt && internal_symbols(file, |own| own == name).is_ok_and(|found| !found.is_empty())
}

/// The offset and the length of a section.
pub fn section(file: &File, name: &[u8]) -> Option<(u64, u64)> {
    let cache = whole(file).cached();
    let header = elf::FileHeader64::<Endianness>::parse(&cache).ok()?;
    let endian = header.endian().ok()?;
    let sections = header.sections(endian, &cache).ok()?;
    sections.section_by_name(endian, name)?.1.file_range(endian)
}

fn symbols(file: &File, table: u32, wanted: impl Fn(&str) -> bool) -> anyhow::Result<Vec<Export>> {
    let bytes = whole(file);
    let cache = bytes.cached();
    let header = elf::FileHeader64::<Endianness>::parse(&cache)?;
    let endian = header.endian()?;
    let segments = header.program_headers(endian, &cache)?;
    let sections = header.sections(endian, &cache)?;
    let table = sections.symbols(endian, &cache, table)?;
    if table.is_empty() {
        return Ok(Vec::new());
    }
    // One read for all names, where the cache would make one for each.
    let names = sections.section(table.string_section())?.data(endian, &cache)?;
    let names = StringTable::new(names, 0, names.len() as u64);
    // Symbols can share one long name or function, which would multiply the file's size.
    let mut budget = bytes.len().saturating_mul(4).min(MAX_SEARCHED_BYTES);
    let mut spend = |spent: u64| {
        budget =
            budget.checked_sub(spent).context("its symbols share their names or their code")?;
        anyhow::Ok(())
    };
    let mut exports = Vec::new();
    for symbol in table.iter().filter(|symbol| !symbol.is_undefined(endian)) {
        let name = String::from_utf8_lossy(symbol.name(endian, names)?);
        spend(name.len() as u64)?;
        if !wanted(&name) {
            continue;
        }
        let address = symbol.st_value(endian);
        let start =
            file_offset(segments, endian, address).filter(|_| symbol.st_type() == elf::STT_FUNC);
        let size = symbol.st_size(endian);
        let mut skipped = 0;
        if let Some(start) = start.filter(|_| cfg!(target_arch = "x86_64"))
            && size <= MAX_FUNCTION_BYTES
        {
            spend(size)?;
            skipped = placement::offset(&bytes.read(start, size));
        }
        let address = address.wrapping_add(skipped);
        let probe_offset = start.map(|start| start.wrapping_add(skipped));
        exports.push(Export {
            name: name.into_owned(),
            offset: start,
            address,
            bytes: size,
            probe_offset,
        });
    }
    Ok(exports)
}

/// Whether it is the toolkit's stub, whose `cuInit` does nothing but return
/// `CUDA_ERROR_STUB_LIBRARY`.
pub fn is_stub(file: &File) -> bool {
    const RETURN_34: &[u8] =
        if cfg!(target_arch = "x86_64") { b"\xb8\x22\0\0\0" } else { b"\x40\x04\x80\x52" };
    let init = exports(file, |name| name == "cuInit")
        .unwrap_or_default()
        .pop()
        .filter(|init| init.bytes <= 24);
    let code = init.and_then(|init| Some(whole(file).read(init.probe_offset?, init.bytes)));
    code.is_some_and(|code| memchr::memmem::find(&code, RETURN_34).is_some())
}

/// The file offset of the function that the loader runs when it has mapped the library.
pub fn initialiser(file: &File) -> Option<u64> {
    let cache = whole(file).cached();
    let (segments, endian) = segments(&cache)?;
    let dynamic = segments.iter().find_map(|segment| segment.dynamic(endian, &cache).ok()?)?;
    let entry = dynamic.iter().find(|entry| entry.d_tag(endian) == elf::DT_INIT)?;
    file_offset(segments, endian, entry.d_val(endian))
}

/// The addresses and file offsets of the code in a library, from its first page.
pub fn code_segments(first_page: &[u8]) -> Option<Vec<(Range<u64>, u64)>> {
    let (segments, endian) = segments(first_page)?;
    let code = segments.iter().filter(|segment| {
        segment.p_type(endian) == elf::PT_LOAD && segment.p_flags(endian) & elf::PF_X != 0
    });
    code.map(|segment| {
        let start = segment.p_vaddr(endian);
        Some((start..start.checked_add(segment.p_filesz(endian))?, segment.p_offset(endian)))
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_known_by_name() {
        assert_eq!(
            Role::of_name("/usr/lib/libcuda.so.580.65.06 (deleted)"),
            Some(Role::Gpu(Vendor::Nvidia.driver()))
        );
        assert_eq!(
            Role::of_name("/site/torch/lib/libamdhip64-1f2e3d.so"),
            Some(Role::Gpu(Vendor::Amd.driver()))
        );
        assert_eq!(Role::of_name("/lib64/ld-linux-x86-64.so.2"), Some(Role::Loader));
        for other in [
            "libnvrtc-builtins.so.13.2",
            "libcudadebugger.so.1",
            "libhiprtc-builtins.so.6",
            "/usr/bin/ld",
            "libcrypt.so.1",
        ] {
            assert_eq!(Role::of_name(other), None, "{other}");
        }
        assert_eq!(version("/lib/libcuda.so.580.65.06").as_deref(), Some("580.65.06"));
        assert_eq!(version("/lib/libcuda.so.1"), None);
    }

    #[test]
    fn a_library_whose_names_all_run_to_the_end_of_their_table_is_refused() {
        use std::os::unix::fs::FileExt;
        let mappings = Target(std::process::id()).mappings().unwrap();
        let libc = mappings.iter().find(|it| Role::of_name(&it.file.path) == Some(Role::Libc));
        let mut copy = tempfile::tempfile().unwrap();
        io::copy(&mut File::open(&libc.unwrap().file.path).unwrap(), &mut copy).unwrap();
        assert!(!exports(&copy, |_| true).unwrap().is_empty());

        let (start, len) = section(&copy, b".dynstr").unwrap();
        copy.write_all_at(&vec![b'a'; len as usize - 1], start).unwrap();
        let refusal = exports(&copy, |_| false).err().unwrap();
        assert!(refusal.to_string().contains("share their names"), "{refusal}");
    }
}
