//! Rewrites a kernel's name so that what it does comes first, and scaffolding is left out.
//!
//! Names that people search for as they are, such as Triton's and XLA's, stay unchanged.

use super::short_name;

/// The nesting of template arguments that is looked into.
const MAX_DEPTH: usize = 8;

const ELEMENT_TYPES: [&str; 18] = [
    "float",
    "double",
    "Half",
    "BFloat16",
    "Float8_e4m3fn",
    "Float8_e5m2",
    "complex",
    "long",
    "int",
    "short",
    "char",
    "bool",
    "__half",
    "__nv_bfloat16",
    "half_t",
    "bfloat16_t",
    "tfloat32_t",
    "float_e4m3_t",
];

/// The arguments of PyTorch's generic kernels that only say how elements are addressed.
const ADDRESSING: [&str; 9] = [
    "array",
    "Array",
    "OffsetCalculator",
    "TrivialOffsetCalculator",
    "TensorListMetadata",
    "TensorListScalarListMetadata",
    "FusedOptimizerTensorListMetadata",
    "LoadWithoutCast",
    "StoreWithoutCast",
];

/// Functors that apply the operation which is one of their arguments.
const ADAPTERS: [&str; 3] = ["BinaryFunctor", "ReduceOp", "func_wrapper_t"];

/// The readable name of a symbol, mangled or not. It still has to be made safe.
pub fn readable(symbol: &str) -> String {
    simplified(&short_name(symbol))
}

/// The readable form of a name that `short_name` gave.
pub fn simplified(name: &str) -> String {
    if !name.contains('<') {
        return without_filler(name);
    }
    of_pytorch(name).or_else(|| of_cutlass(name)).unwrap_or_else(|| compact(name, 0))
}

/// A name such as `head<arguments>rest`.
struct Template<'a> {
    head: &'a str,
    arguments: Vec<&'a str>,
    rest: &'a str,
}

impl<'a> Template<'a> {
    fn parse(name: &'a str) -> Self {
        let head_end = name.find(['<', '(', '{']).unwrap_or(name.len());
        let (head, tail) = name.split_at(head_end);
        let without_arguments = Self { head, arguments: Vec::new(), rest: tail };
        if !tail.starts_with('<') {
            return without_arguments;
        }
        let mut arguments = Vec::new();
        let mut start = 1;
        let mut depth = 0;
        for (at, c) in tail.char_indices() {
            match c {
                '<' | '(' | '{' => depth += 1,
                '>' | ')' | '}' if depth == 1 => {
                    arguments.push(tail[start..at].trim());
                    return Self { head, arguments, rest: &tail[at + 1..] };
                }
                '>' | ')' | '}' => depth -= 1,
                ',' if depth == 1 => {
                    arguments.push(tail[start..at].trim());
                    start = at + 1;
                }
                _ => {}
            }
        }
        without_arguments
    }
}

fn identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
}

fn element_type(text: &str) -> Option<&str> {
    identifiers(text).find(|word| ELEMENT_TYPES.contains(word))
}

fn is_number(argument: &str) -> bool {
    argument.parse::<i64>().is_ok()
}

/// `add<float> [vectorized_elementwise 4]`, for the generic kernels that run most of PyTorch's
/// operations.
fn of_pytorch(name: &str) -> Option<String> {
    let kernel = Template::parse(name);
    let is_generic = kernel.head.contains("elementwise_")
        || ["reduce_kernel", "multi_tensor_apply_kernel"].contains(&kernel.head);
    if !is_generic {
        return None;
    }
    let mut variant = vec![kernel.head.trim_start_matches('_').replace("_kernel", "")];
    variant.extend(kernel.arguments.iter().filter(|it| is_number(it)).map(|it| it.to_string()));
    let operation = operation_among(&kernel.arguments, &mut variant, 0)?;
    if name.contains("LoadWithCast") {
        variant.push("cast".into());
    }
    Some(format!("{operation} [{}]", variant.join(" ")))
}

/// Finds the functor that does the work. The functors around it are added to `variant`.
fn operation_among(arguments: &[&str], variant: &mut Vec<String>, depth: usize) -> Option<String> {
    let mut functors = arguments.iter().map(|argument| (*argument, Template::parse(argument)));
    let (argument, functor) = functors.find(|(_, it)| is_functor(it.head))?;
    let head = functor.head;
    let is_plain_adapter = ADAPTERS.contains(&head) || head.starts_with("gpu_");
    let is_adapter = is_plain_adapter
        || head.ends_with("UnaryFunctor")
        || head.contains("Op") && head.ends_with("Functor");
    if is_adapter
        && depth < MAX_DEPTH
        && let Some(operation) = operation_among(&functor.arguments, variant, depth + 1)
    {
        if !is_plain_adapter {
            variant.push(head.trim_end_matches("Functor").into());
        }
        return Some(operation);
    }
    if head.starts_with("CUDAFunctorOn") {
        variant.push("scalar".into());
    }
    // A function that dispatches on the element type shows it only in its innermost lambda.
    let of_lambda = argument.rsplit_once("{lambda").and_then(|(_, it)| element_type(it));
    let of_template = functor.arguments.iter().find_map(|it| element_type(it));
    Some(match of_template.or(of_lambda) {
        Some(element) => format!("{}<{element}>", operation_name(head)),
        None => operation_name(head).into(),
    })
}

fn is_functor(head: &str) -> bool {
    let last_word = head.rsplit(' ').next().unwrap_or(head);
    head.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && !ELEMENT_TYPES.contains(&last_word)
        && !ADDRESSING.contains(&head)
        && !["true", "false"].contains(&head)
}

fn operation_name(functor: &str) -> &str {
    const PREFIXES: [&str; 4] =
        ["CUDAFunctor_", "CUDAFunctorOnSelf_", "CUDAFunctorOnOther_", "launch_"];
    const SUFFIXES: [&str; 8] =
        ["_impl", "_cuda", "_kernel", "_cuda", "_functor", "Functor", "Ops", "CUDAKernelImpl"];
    let name = PREFIXES.iter().find_map(|it| functor.strip_prefix(it)).unwrap_or(functor);
    let name = SUFFIXES.iter().fold(name, |name, it| name.strip_suffix(it).unwrap_or(name));
    if name.is_empty() { functor } else { name }
}

/// CUTLASS launches everything through a few templates, whose one argument is the real kernel.
fn of_cutlass(name: &str) -> Option<String> {
    let mut inner = name;
    for _ in 0..MAX_DEPTH {
        let wrapper = Template::parse(inner);
        let is_wrapper = ["Kernel", "Kernel2", "device_kernel"].contains(&wrapper.head)
            || wrapper.head.starts_with("enable_sm");
        match wrapper.arguments[..] {
            [only] if is_wrapper && is_functor(Template::parse(only).head) => inner = only,
            _ => break,
        }
    }
    if inner.len() == name.len() {
        return None;
    }
    // Which of a convolution's three passes it is shows only deep inside its arguments.
    let passes = ["Conv2dFprop", "Conv2dDgrad", "Conv2dWgrad"];
    let Some(pass) = passes.iter().find(|pass| inner.contains(**pass)) else {
        return Some(compact(inner, 0));
    };
    let element = element_type(inner).map(|it| format!("<{it}>")).unwrap_or_default();
    let tile = inner.find("GemmShape<").map(|at| Template::parse(&inner[at..]).arguments);
    let tile = tile.unwrap_or_default().join("x");
    Some(format!("{pass}{element} [{} {tile}]", Template::parse(inner).head))
}

/// The kernels of cuDNN and cuBLAS spell out every parameter of their generator.
fn without_filler(name: &str) -> String {
    if !name.starts_with("sm") || !name.contains("_xmma_") {
        return name.into();
    }
    let is_filler = |word: &str| {
        ["", "g1", "execute", "kernel", "5x"].contains(&word)
            || word.starts_with("warpsize")
            || word.starts_with("warpgroupsize")
    };
    let words = name.split('_').filter(|word| !is_filler(word));
    words.map(|word| word.trim_start_matches("tilesize")).collect::<Vec<_>>().join("_")
}

/// Any other template: without casts, parameter lists and the scaffolding of lambdas.
fn compact(name: &str, depth: usize) -> String {
    let Template { head, arguments, rest } = Template::parse(name);
    if arguments.is_empty() || depth == MAX_DEPTH {
        return without_parentheses(name);
    }
    if head.ends_with("Shape") && arguments.iter().all(|it| is_number(it)) {
        return arguments.join("x");
    }
    let mut shown = Vec::new();
    for run in arguments.chunk_by(|a, b| a == b) {
        let argument = compact(run[0], depth + 1);
        if run.len() > 2 && !is_number(&argument) {
            shown.push(format!("{argument}×{}", run.len()));
        } else {
            shown.extend(std::iter::repeat_n(argument, run.len()));
        }
    }
    format!("{head}<{}>{}", shown.join(", "), without_parentheses(rest))
}

fn without_parentheses(text: &str) -> String {
    let mut outside = String::new();
    let mut depth = 0_usize;
    for c in text.chars() {
        match c {
            '(' => depth += 1,
            ')' => depth = depth.saturating_sub(1),
            '}' => {}
            _ if depth == 0 => outside.push(c),
            _ => {}
        }
    }
    outside.replace("::operator ", "::").replace("::{lambda#", ".λ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    #[test]
    fn the_operation_comes_first() {
        let cases = [
            (
                "elementwise_kernel<128, 2, gpu_kernel_impl_nocast<BUnaryFunctor<float, float, \
                 float, MulFunctor<float>>>(TensorIteratorBase&)::{lambda(int)#1}>",
                "Mul<float> [elementwise 128 2 BUnary]",
            ),
            (
                "vectorized_elementwise_kernel<4, silu_kernel(TensorIteratorBase&)::{lambda()#1}\
                 ::operator()() {lambda(Half)#1}, array<char*, 2>>",
                "silu<Half> [vectorized_elementwise 4]",
            ),
            (
                "reduce_kernel<512, 1, ReduceOp<float, ArgMaxOps<float>, unsigned int, long, 4>>",
                "ArgMax<float> [reduce 512 1]",
            ),
            (
                "Kernel2<cutlass_80_simt_sgemm_64x64_8x5_tn_align1>",
                "cutlass_80_simt_sgemm_64x64_8x5_tn_align1",
            ),
            ("nchwToNhwcKernel<float, float, float, (Kind)2>", "nchwToNhwcKernel<float×3, 2>"),
        ];
        for (name, expected) in cases {
            assert_eq!(simplified(name), expected);
        }
    }

    #[test]
    fn names_that_are_searched_for_or_only_look_generic_stay() {
        for name in [
            "triton_poi_fused_add_relu_3",
            "loop_add_fusion_2",
            "reduce_kernel<float, 256>",
            "Kernel<4>",
        ] {
            assert_eq!(readable(name), name);
        }
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn brackets_in_any_order_give_a_name_of_bounded_length(
            name in "(reduce_kernel<|Kernel<|gpu_|ReduceOp|GemmShape<|[<>(){},é1]){0,40}"
        ) {
            prop_assert!(simplified(&name).len() <= 3 * name.len());
        }
    }
}
