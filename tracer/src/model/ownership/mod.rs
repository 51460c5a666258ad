//! Whose code a frame is, so that views can lead with the user's own.

pub mod pytorch;

use crate::event::Frame;
use crate::text::file_name;
use std::sync::Arc;

/// From what says least about a program to what says most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// Drivers, runtimes, standard libraries, and frameworks' native code.
    System,
    /// Of the program, but without a name.
    Unnamed,
    /// The Python side of a framework.
    Framework,
    /// A node of PyTorch's backward pass, whose thread has none of the program's frames.
    Backward,
    /// Any other installed package.
    Package,
    User,
}

const FRAMEWORKS: [&str; 14] = [
    "torch",
    "jax",
    "jaxlib",
    "triton",
    "cupy",
    "cupyx",
    "cupy_backends",
    "numba",
    "tensorflow",
    "keras",
    "cuda",
    "pycuda",
    "rmm",
    "torchvision",
];
/// Marks in the paths of Python code that a framework generates, or has outside `site-packages`.
const FRAMEWORK_PYTHON: [&str; 6] = [
    "<frozen ",
    "<eval_with_key",
    "torchinductor_",
    "/inductor_cache/",
    "/pytorch/torch/",
    "/lib/python3.",
];
/// The file of code that was given to `exec`, and of `python -c`.
const EXECUTED_TEXT: &str = "<string>";
/// torch.compile names a file `c` and a hash, and puts it in a folder named after the hash's start.
const COMPILED_NAME_LEN: usize = 52;
const SYSTEM_FOLDERS: [&str; 6] =
    ["/usr/lib", "/lib/", "/lib64/", "/opt/rocm", "/usr/local/cuda", "/usr/include/"];
const SYSTEM_LIBRARIES: [&str; 33] = [
    "libc.",
    "libc-",
    "ld-",
    "libpthread",
    "libdl",
    "libstdc++",
    "libgomp",
    "libomp",
    "libffi",
    "libpython",
    "python3",
    "libcuda",
    "libcubl",
    "libcudnn",
    "libcufft",
    "libcurand",
    "libcusol",
    "libcuspa",
    "libnv",
    "libnccl",
    "librccl",
    "libamd",
    "libhip",
    "libroc",
    "libMIOpen",
    "libtorch",
    "libc10",
    "_ctypes",
    "libcutensor",
    "libmagma",
    // Triton compiles these into its cache.
    "__triton_launcher.",
    "cuda_utils.",
    "hip_utils.",
];
/// Of what is linked or compiled into the program itself.
const SYSTEM_FUNCTIONS: [&str; 9] = [
    "__cuda",
    "libcudart_static",
    "__device_stub",
    "__wrapper__device_stub",
    "__hip",
    "std::",
    "thrust::",
    "cub::",
    "_start",
];
const SYSTEM_APIS: [&str; 6] = ["cuda", "cublas", "cudnn", "cufft", "curand", "hip"];
pub const PYTORCH: &str = "PyTorch";
pub const XLA: &str = "XLA";
/// By words in a function's name or in its library's path.
const CACHES: [(&str, &str); 6] = [
    ("CachingAllocator", PYTORCH),
    ("CachingHostAllocator", PYTORCH),
    ("cupy/cuda/memory", "CuPy"),
    ("cupy/cuda/pinned_memory", "CuPy"),
    ("BFCAllocator", XLA),
    ("pool_memory_resource", "RMM"),
];

/// The path within `site-packages`.
pub fn installed(path: &str) -> Option<&str> {
    path.rsplit_once("site-packages/")
        .or_else(|| path.rsplit_once("dist-packages/"))
        .map(|(_, rest)| rest)
}

fn of_python(file: &str) -> Owner {
    match installed(file).map(|rest| rest.split('/').next().unwrap_or(rest)) {
        Some(package) if FRAMEWORKS.contains(&package) => Owner::Framework,
        Some(_) => Owner::Package,
        None if FRAMEWORK_PYTHON.iter().any(|mark| file.contains(mark)) => Owner::Framework,
        None if is_compiled(file) => Owner::Framework,
        None => Owner::User,
    }
}

/// Whether torch.compile wrote the file, wherever its cache is.
fn is_compiled(file: &str) -> bool {
    let mut parts = file.strip_suffix(".py").unwrap_or_default().rsplit('/');
    let (Some(name), Some(folder)) = (parts.next(), parts.next()) else { return false };
    name.len() == COMPILED_NAME_LEN && name.starts_with('c') && name.get(1..3) == Some(folder)
}

/// Text that a package executes, as Triton does its launchers, is that package's.
fn of_executed_text(callers: &[Arc<Frame>]) -> Owner {
    let mut files = callers.iter().filter(|it| it.is_python()).filter_map(|it| it.file.as_deref());
    files.find(|file| *file != EXECUTED_TEXT).map_or(Owner::User, of_python)
}

fn of_native(frame: &Frame, library: &str) -> Owner {
    let starts =
        |text: &str, prefixes: &[&str]| prefixes.iter().any(|prefix| text.starts_with(prefix));
    let function = frame.function.as_deref().unwrap_or_default();
    let file = frame.file.as_deref().unwrap_or_default();
    let is_api = SYSTEM_APIS.iter().any(|api| {
        function.strip_prefix(api).is_some_and(|rest| rest.starts_with(char::is_uppercase))
    });
    if pytorch::backward(frame).is_some() {
        return Owner::Backward;
    }
    let is_system_library = installed(library).is_some()
        || library.contains("/lib-dynload/")
        || starts(library, &SYSTEM_FOLDERS)
        || starts(file_name(library), &SYSTEM_LIBRARIES);
    let is_system_source =
        starts(file, &SYSTEM_FOLDERS) || file_name(file).starts_with("cuda_runtime");
    let is_system_function = starts(function, &SYSTEM_FUNCTIONS) || is_api && frame.line.is_none();
    if is_system_library || is_system_source || is_system_function {
        Owner::System
    } else if function.is_empty() {
        Owner::Unnamed
    } else {
        Owner::User
    }
}

/// The owner of each frame.
pub fn owners(frames: &[Arc<Frame>]) -> impl Iterator<Item = Owner> {
    let callees = std::iter::once(None).chain(frames.iter().map(|frame| frame.function.as_deref()));
    frames.iter().zip(callees).enumerate().map(|(index, (frame, callee))| match &frame.library {
        None if frame.file.as_deref() == Some(EXECUTED_TEXT) => of_executed_text(&frames[index..]),
        None => of_python(frame.file.as_deref().unwrap_or_default()),
        // nvcc gives a kernel's name to a function that only calls its stub.
        _ if callee.is_some_and(|it| {
            it.starts_with("__device_stub__Z") || it.starts_with("__wrapper__device_stub")
        }) =>
        {
            Owner::System
        }
        Some(library) => of_native(frame, library),
    })
}

pub fn has_own_code(frames: &[Arc<Frame>]) -> bool {
    owners(frames).any(|owner| owner != Owner::System)
}

/// The index of the innermost frame among those that say most.
pub fn leading(frames: &[Arc<Frame>]) -> Option<usize> {
    owners(frames)
        .enumerate()
        .min_by_key(|(_, owner)| std::cmp::Reverse(*owner))
        .map(|(index, _)| index)
}

/// Whose caching allocator the stack goes through.
pub fn cache(frames: &[Arc<Frame>]) -> Option<&'static str> {
    let mut names = frames.iter().flat_map(|frame| [&frame.function, &frame.library]).flatten();
    names
        .find_map(|name| CACHES.iter().find(|(words, _)| name.contains(words)))
        .map(|(_, whose)| *whose)
}

/// What a call site means under the caching allocator of the framework `whose`.
pub fn cache_caveat(whose: &str) -> String {
    let remedy = if whose == PYTORCH { ", which --tensors shows" } else { "" };
    format!(
        "under {whose}'s caching allocator, a line is the one that made the cache grow; \
         what holds the memory now may be another{remedy}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const TORCH: &str = "/venv/lib/python3.12/site-packages/torch";

    /// A frame is a Python file, or a library and a function.
    fn shown(stack: &[&str]) -> String {
        let frame = |text: &&str| match text.split_once(' ') {
            Some((library, function)) => Frame {
                library: Some(library.into()),
                function: Some(function.into()),
                ..Frame::default()
            },
            None => Frame { file: Some((*text).into()), ..Frame::default() },
        };
        let frames: Vec<_> = stack.iter().map(frame).map(Arc::new).collect();
        frames[leading(&frames).unwrap()].to_string()
    }

    #[test]
    fn generated_launchers_give_way_to_the_users_line() {
        let launcher = "/home/a/.triton/cache/7f/__triton_launcher.cpython-312.so launch";
        let compiled = format!("/scratch/ab/cab{}.py", "x".repeat(49));
        let runner = format!("{TORCH}/_inductor/runtime/triton_heuristics.py");
        assert_eq!(shown(&[launcher, "<string>", &runner, &compiled, "/a/train.py"]), "train.py");
        assert_eq!(shown(&[launcher, &runner, "<string>"]), "<string>");
    }

    #[test]
    fn the_autograd_thread_is_named_after_its_node() {
        let engine = "libtorch_cpu.so torch::autograd::Engine::evaluate_function";
        let segment = "libc10_cuda.so c10::cuda::CUDACachingAllocator::ExpandableSegment::map";
        let node = "libtorch_cpu.so torch::autograd::generated::AddmmBackward0::apply";
        assert_eq!(shown(&[segment, node, engine]), "backward of addmm");
        assert_eq!(shown(&[segment, engine]), "backward, between operators");
        let runner = format!("{TORCH}/autograd/function.py");
        let node = "libtorch_python.so torch::autograd::PyNode::apply";
        assert_eq!(shown(&[&runner, node, engine]), "backward of a Python or compiled function");
        assert_eq!(shown(&[&runner, "/a/ops.py", node, engine]), "ops.py");
    }
}
