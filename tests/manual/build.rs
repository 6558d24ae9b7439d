//! Copies each Rust and TOML block of the manual to `$OUT_DIR/PAGE-N.LANGUAGE`, for the tests to
//! include. Doctests would not do: they find no GPU, and their hidden lines show on a page.

use std::{env, fs, io, path::Path};

/// Source files whose documentation has examples that need a GPU, and their names as pages.
const SOURCES: &[(&str, &str)] = &[("cuda/src/lib.rs", "cuda"), ("cuda/src/memop.rs", "memops")];

/// The variables that a block hands to its test, as its value.
const RESULTS: &[(&str, &str)] = &[
    ("collectives-1", "data"),
    ("cuda-1", "memory"),
    ("cudarc-1", "weights"),
    ("files-1", "weights"),
    ("groups-1", "(grid, b)"),
    ("memops-1", "(words, done)"),
    ("troubleshooting-1", "pending"),
];

fn read(path: impl AsRef<Path>) -> io::Result<String> {
    let path = Path::new("../..").join(path);
    println!("cargo::rerun-if-changed={}", path.display());
    fs::read_to_string(path)
}

/// The Markdown of a source file's doc comments, without the lines that rustdoc hides.
fn documentation(source: &str) -> String {
    let lines = source.lines().filter_map(|it| it.strip_prefix("//!").or(it.strip_prefix("///")));
    let lines = lines.map(|line| line.strip_prefix(' ').unwrap_or(line));
    Vec::from_iter(lines.filter(|line| !line.starts_with("# "))).join("\n")
}

/// Each page's name and text.
fn pages() -> io::Result<Vec<(String, String)>> {
    let mut pages = vec![("README".into(), read("README.md")?)];
    println!("cargo::rerun-if-changed=../../docs");
    for entry in fs::read_dir("../../docs")? {
        if let Some(name) = entry?.file_name().to_string_lossy().strip_suffix(".md") {
            pages.push((name.into(), read(format!("docs/{name}.md"))?));
        }
    }
    for &(path, name) in SOURCES {
        pages.push((name.into(), documentation(&read(path)?)));
    }
    pages.sort();
    Ok(pages)
}

fn main() -> io::Result<()> {
    let (out, mut rust_blocks) = (env::var_os("OUT_DIR").expect("cargo sets it"), Vec::new());
    for (page, text) in pages()? {
        for language in ["rust", "toml"] {
            let fenced = text.split("\n```").skip(1).step_by(2);
            let blocks = fenced.filter_map(|it| it.strip_prefix(language)?.split_once('\n'));
            for ((_attributes, code), number) in blocks.zip(1..) {
                let name = format!("{page}-{number}");
                let result = RESULTS.iter().find(|it| it.0 == name).map_or("", |it| it.1);
                let is_whole = language == "toml" || code.contains("fn main");
                let code = if is_whole { code.into() } else { format!("{{\n{code}\n{result}}}") };
                fs::write(Path::new(&out).join(format!("{name}.{language}")), code)?;
                rust_blocks.extend((language == "rust").then_some(name));
            }
        }
    }
    println!("cargo::rustc-env=RUST_BLOCKS={}", rust_blocks.join(" "));
    Ok(())
}
