//! `uprobe_multi` programs and links, which aya 0.14 lacks. A newer aya can replace this file.

use anyhow::{Context, Result, bail};
use aya::maps::Map;
use aya_obj::btf::BtfFeatures;
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

const SLEEPABLE: u32 = 1 << 4;
const ON_RETURN: u32 = 1;
const VERIFIER_LOG_BYTES: usize = 1 << 20;

pub struct Program {
    fd: OwnedFd,
    on_return: bool,
}

/// Loads programs from `object` a second time, for multi links, over the maps that aya created.
pub fn load<const N: usize>(
    object: &[u8],
    ebpf: &aya::Ebpf,
    names: [&str; N],
) -> Result<[Program; N]> {
    let mut object = aya_obj::Object::parse(object)?;
    let features = BtfFeatures::new(true, true, true, true, true, true, true, true);
    let btf =
        object.fixup_and_sanitize_btf(&features)?.context("the probes have no BTF")?.to_bytes();
    let mut attributes = blank();
    attributes.__bindgen_anon_7.btf = btf.as_ptr() as u64;
    attributes.__bindgen_anon_7.btf_size = btf.len() as u32;
    let btf = bpf(bpf_cmd::BPF_BTF_LOAD, &attributes).context("cannot load the probes' BTF")?;

    let mut maps = Vec::new();
    for (name, definition) in std::mem::take(&mut object.maps) {
        let Some(Map::Array(map) | Map::HashMap(map) | Map::RingBuf(map)) = ebpf.map(&name) else {
            bail!("the map {name} was not created");
        };
        maps.push((name, map.fd().as_fd().as_raw_fd(), definition));
    }
    let text_sections = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_maps(
        maps.iter().map(|(name, fd, map)| (name.as_str(), *fd, map)),
        &text_sections,
    )?;
    object.relocate_calls(&text_sections)?;

    let programs =
        names.iter().map(|name| load_one(&object, name, &btf)).collect::<Result<Vec<_>>>()?;
    Ok(programs.try_into().unwrap_or_else(|_| unreachable!("one program for each name")))
}

fn load_one(object: &aya_obj::Object, name: &str, btf: &OwnedFd) -> Result<Program> {
    let program = object.programs.get(name).with_context(|| format!("no program {name}"))?;
    let function = &object.functions[&program.function_key()];
    let function_info = function.func_info.func_info_bytes();
    let mut attributes = blank();
    // SAFETY: every member of the union is plain integers, and all are zero.
    let load = unsafe { &mut attributes.__bindgen_anon_3 };
    load.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
    load.expected_attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
    load.prog_flags = SLEEPABLE;
    load.insns = function.instructions.as_ptr() as u64;
    load.insn_cnt = function.instructions.len() as u32;
    load.license = program.license.as_ptr() as u64;
    load.prog_btf_fd = btf.as_raw_fd() as u32;
    load.func_info = function_info.as_ptr() as u64;
    load.func_info_cnt = function.func_info.len() as u32;
    load.func_info_rec_size = function.func_info_rec_size as u32;
    load.prog_name.iter_mut().zip(name.bytes().take(15)).for_each(|(slot, byte)| *slot = byte as _);

    let on_return = matches!(program.section, aya_obj::ProgramSection::URetProbe { .. });
    let fd = bpf(bpf_cmd::BPF_PROG_LOAD, &attributes).map_err(|error| {
        let mut log = vec![0u8; VERIFIER_LOG_BYTES];
        attributes.__bindgen_anon_3.log_buf = log.as_mut_ptr() as u64;
        attributes.__bindgen_anon_3.log_size = log.len() as u32;
        attributes.__bindgen_anon_3.log_level = 1;
        let _ = bpf(bpf_cmd::BPF_PROG_LOAD, &attributes);
        let log = String::from_utf8_lossy(&log);
        // The last line is statistics.
        let reason =
            log.trim_end_matches(['\0', '\n']).lines().nth_back(1).unwrap_or("no reason given");
        anyhow::Error::new(error).context(format!("the kernel refused the probe {name} ({reason})"))
    })?;
    Ok(Program { fd, on_return })
}

impl Program {
    /// Probes `file` at each offset, with its cookie, in one process or in all. Closing the link
    /// removes the probes, and takes some tens of milliseconds.
    pub fn attach(
        &self,
        file: &impl AsRawFd,
        sites: &[(u64, u64)],
        pid: Option<u32>,
    ) -> io::Result<OwnedFd> {
        self.link(&format!("/proc/self/fd/{}", file.as_raw_fd()), sites, pid.unwrap_or(0))
    }

    /// A kernel that has multi links gets as far as noticing that a folder cannot be probed.
    pub fn can_link(&self) -> bool {
        self.link("/", &[(0, 0)], 0).is_err_and(|error| error.raw_os_error() == Some(libc::EBADF))
    }

    /// Early kernels limit a link to the main thread. Their fix also began to refuse negative ids.
    pub fn scopes_by_process(&self) -> bool {
        self.link("/", &[(0, 0)], u32::MAX)
            .is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    }

    fn link(&self, path: &str, sites: &[(u64, u64)], pid: u32) -> io::Result<OwnedFd> {
        let path = CString::new(path)?;
        let (offsets, cookies): (Vec<u64>, Vec<u64>) = sites.iter().copied().unzip();
        let mut attributes = blank();
        attributes.link_create.__bindgen_anon_1.prog_fd = self.fd.as_raw_fd() as u32;
        attributes.link_create.attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
        // SAFETY: every member of the union is plain integers, and this one is all zero.
        let multi = unsafe { &mut attributes.link_create.__bindgen_anon_3.uprobe_multi };
        multi.path = path.as_ptr() as u64;
        multi.offsets = offsets.as_ptr() as u64;
        multi.cookies = cookies.as_ptr() as u64;
        multi.cnt = offsets.len() as u32;
        multi.flags = if self.on_return { ON_RETURN } else { 0 };
        multi.pid = pid;
        bpf(bpf_cmd::BPF_LINK_CREATE, &attributes)
    }
}

fn blank() -> bpf_attr {
    // SAFETY: it is a union of plain integers.
    unsafe { std::mem::zeroed() }
}

/// Runs one of the commands that return a new descriptor.
fn bpf(command: bpf_cmd, attributes: &bpf_attr) -> io::Result<OwnedFd> {
    // The kernel writes the size of its log back.
    let mut attributes = *attributes;
    // SAFETY: each caller keeps alive the buffers that its attributes point to.
    let fd = unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>())
    };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
