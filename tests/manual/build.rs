//! Copies each Rust and TOML block of the README and the docs to `$OUT_DIR/PAGE-N.LANGUAGE`, for the
//! tests to include. Doctests would not do: they find no GPU, and their hidden lines show on a page.

use std::{env, fs, io, path::PathBuf};

/// The variables that a block hands to its test, as its value.
const RESULTS: &[(&str, &str)] =
    &[("files-1", "weights"), ("groups-1", "(grid, b)"), ("hook-1", "pending")];

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    println!("cargo::rerun-if-changed=../../README.md\ncargo::rerun-if-changed=../../docs");
    let mut pages = vec![PathBuf::from("../../README.md")];
    for entry in fs::read_dir("../../docs")? {
        pages.push(entry?.path());
    }
    pages.retain(|page| page.extension().is_some_and(|it| it == "md"));
    pages.sort();

    let mut rust_blocks = Vec::new();
    for page in pages {
        let (text, stem) = (fs::read_to_string(&page)?, page.file_stem().unwrap_or_default());
        for language in ["rust", "toml"] {
            let fenced = text.split("\n```").skip(1).step_by(2);
            let blocks =
                fenced.filter_map(|it| Some(it.strip_prefix(language)?.split_once('\n')?.1));
            for (code, number) in blocks.zip(1..) {
                let name = format!("{}-{number}", stem.display());
                let result = RESULTS.iter().find(|it| it.0 == name).map_or("", |it| it.1);
                let is_whole = language == "toml" || code.contains("fn main");
                let code = if is_whole { code.into() } else { format!("{{\n{code}\n{result}}}") };
                fs::write(out.join(format!("{name}.{language}")), code)?;
                rust_blocks.extend((language == "rust").then_some(name));
            }
        }
    }
    println!("cargo::rustc-env=RUST_BLOCKS={}", rust_blocks.join(" "));
    Ok(())
}
