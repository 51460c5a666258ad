//! Prints one API's function table: signatures from the vendor's headers, meanings from `input/`.

mod annotations;
mod declarations;
mod rows;
mod types;

use annotations::Annotations;
use anyhow::{Result, bail};
use declarations::Declarations;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (source, annotations) = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["cuda", include] => (translate_cuda_headers(include)?, include_str!("../input/cuda.txt")),
        ["hip", bindings] => (
            std::fs::read_to_string(bindings)? + include_str!("../input/hip_undeclared.rs"),
            include_str!("../input/hip.txt"),
        ),
        _ => bail!("usage: tablegen cuda INCLUDE_DIR | tablegen hip BINDINGS_FILE"),
    };
    print!("{}", rows::table(&Declarations::parse(&source)?, &Annotations::parse(annotations)?)?);
    Ok(())
}

fn translate_cuda_headers(include: &str) -> Result<String> {
    let input = concat!(env!("CARGO_MANIFEST_DIR"), "/input");
    let bindings = bindgen::builder()
        .header(format!("{input}/cuda_all.h"))
        .clang_args(["-I", include, "-I", input])
        .allowlist_function("cu[A-Z].*")
        .generate_comments(false)
        .layout_tests(false)
        .formatter(bindgen::Formatter::None)
        .generate()?;
    Ok(bindings.to_string())
}
