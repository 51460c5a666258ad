//! What the rules need to know of a kernel: its name, its resources and its parameters.

use crate::diagnose::case::Case;
use crate::image::compatibility::{self, Verdict};
use crate::image::{Code, Description, Kernel, amd};
use crate::text::{demangled, listed, readable, shortened};
use smol_str::SmolStr;

pub struct Parameter {
    /// Its type says so.
    pub is_pointer: bool,
    /// Its type says so or, without one, its size allows it.
    pub may_be_pointer: bool,
}

pub fn kernel_name(symbol: &str) -> String {
    shortened(&readable(symbol), 120)
}

pub fn kernel_list(kernels: &[Option<SmolStr>]) -> Option<String> {
    let name = |symbol: &Option<SmolStr>| {
        symbol.as_deref().map_or("(not known)".into(), |symbol| shortened(&readable(symbol), 100))
    };
    (!kernels.is_empty()).then(|| listed(kernels.iter().map(name), 8))
}

/// The part of an image that the call's GPU runs.
pub fn code_in_use<'a>(case: &Case, description: &'a Description) -> Option<&'a Code> {
    let code = &description.code;
    match (case.gpu().architecture, &code[..]) {
        (_, [only]) => Some(only),
        _ if case.is_hip() => amd::compatibility::judge(code, &case.amd_gpu()?.target?, None).1,
        (gpu, _) => match compatibility::judge(code, gpu?, None) {
            (Verdict::Native | Verdict::Jit, chosen) => chosen,
            _ => None,
        },
    }
}

/// A kernel, in the code that the call's GPU runs. Unless the call names its module, only one
/// may have had it looked up.
pub fn described<'a>(case: &Case<'a>, symbol: &str) -> Option<&'a Kernel> {
    let is_launched =
        case.call.launch.as_ref().is_some_and(|it| it.kernel.as_deref() == Some(symbol));
    let description = match case.description().filter(|_| is_launched) {
        Some(description) => description,
        None => {
            case.subject.description(case.subject.process.modules.only_one_with(symbol)?.image)?
        }
    };
    let kernels = &code_in_use(case, description)?.symbols.as_ref()?.kernels;
    kernels.iter().find(|kernel| kernel.symbol == symbol)
}

/// From the kernel's C++ signature, or else from its image.
pub fn parameters(case: &Case, symbol: &str) -> Option<Vec<Parameter>> {
    if let Some(types) = parameter_types(&demangled(symbol)) {
        let parameter = |name: &&str| {
            let is_pointer =
                name.trim_end_matches(|c: char| c.is_alphabetic() || c == ' ').ends_with('*');
            Parameter { is_pointer, may_be_pointer: is_pointer }
        };
        return Some(types.iter().map(parameter).collect());
    }
    let sizes = described(case, symbol)?.parameter_bytes.as_ref()?;
    let parameter = |bytes: &u32| Parameter { is_pointer: false, may_be_pointer: *bytes == 8 };
    Some(sizes.iter().map(parameter).collect())
}

/// What stands between the last pair of parentheses, split at the commas outside any brackets.
fn parameter_types(signature: &str) -> Option<Vec<&str>> {
    let inside = signature.strip_suffix(')')?;
    let mut types = Vec::new();
    let mut end = inside.len();
    let mut depth = 0;
    for (at, character) in inside.char_indices().rev() {
        match character {
            '(' | ',' if depth == 0 => {
                types.push(inside[at + 1..end].trim());
                end = at;
                if character == '(' {
                    types.retain(|name| !name.is_empty());
                    types.reverse();
                    // A pack that was not expanded stands for any number of parameters.
                    return types.iter().all(|name| !name.contains("...")).then_some(types);
                }
            }
            ')' | '>' | '}' | ']' => depth += 1,
            '(' | '<' | '{' | '[' => depth -= 1,
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_is_split_outside_its_brackets() {
        let signature =
            "void (anonymous namespace)::k<f(int, int)>(float const*, pair<int, int>, int)";
        assert_eq!(parameter_types(signature).unwrap(), ["float const*", "pair<int, int>", "int"]);
        assert_eq!(parameter_types("idle()").unwrap(), [""; 0]);
        assert_eq!(parameter_types("axpy"), None);
    }
}
