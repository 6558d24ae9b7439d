//! Compiles the driver and the kernels' own source into `OUT_DIR/lib/libcuda.so.1`.

use std::{
    env, fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

/// The first holds links to the other crates' kernels, which puts copies into this one's package.
const KERNEL_FOLDERS: &[&str] = &["kernels", "tests/kernels"];

/// These make the compiler call the driver's hooks before every load and store of a kernel.
const INSTRUMENT: &str = "-fsanitize=kernel-address,alignment -fno-strict-aliasing -fno-exceptions";
const INSTRUMENT_GCC: &str = "--param=asan-instrumentation-with-call-threshold=0 \
    --param=asan-stack=0 --param=asan-globals=0 -Wno-unknown-pragmas";
const INSTRUMENT_CLANG: &str = "-mllvm -asan-instrumentation-with-call-threshold=0 \
    -mllvm -asan-stack=0 -mllvm -asan-globals=0 -mllvm -asan-kernel-mem-intrinsic-prefix \
    -Wno-pass-failed";

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let compiler = cc::Build::new().cpp(true).opt_level(2).debug(false).get_compiler();
    let compile = |name: &str, source: String, flags: &str| -> io::Result<PathBuf> {
        let (file, object) = (out.join(format!("{name}.cpp")), out.join(format!("{name}.o")));
        fs::write(&file, source)?;
        // Fibers switch stacks by longjmp, which fortified builds and shadow stacks forbid.
        let common = "-std=c++17 -Wall -Wextra -g1 -fvisibility=hidden -U_FORTIFY_SOURCE \
            -fcf-protection=none -Idriver -c";
        let mut command = compiler.to_command();
        command.args(common.split_whitespace()).args(flags.split_whitespace());
        run(command.arg(file).arg("-o").arg(&object))?;
        Ok(object)
    };

    // One translation unit parses the standard headers once, which is most of the work.
    let driver = sources("driver", "cpp")?.iter().map(|path| include(path)).collect();
    let mut objects = vec![compile("driver", driver, "-O1")?];

    let dialect = if compiler.is_like_clang() { INSTRUMENT_CLANG } else { INSTRUMENT_GCC };
    for folder in KERNEL_FOLDERS {
        for path in sources(folder, "cu")? {
            let mut source = include(Path::new("shim.h")) + &include(&path);
            for name in kernel_names(&fs::read_to_string(&path)?) {
                source += &format!("SIM_KERNEL({name})\n");
            }
            let name = format!("kernels{}", objects.len());
            objects.push(compile(&name, source, &format!("{INSTRUMENT} {dialect}"))?);
        }
    }

    let lib = out.join("lib");
    fs::create_dir_all(&lib)?;
    let link = "-shared -pthread -Wl,-soname,libcuda.so.1,-z,defs,-z,nodelete,-z,now \
        -Wl,--version-script=driver/exports.map -o";
    run(compiler
        .to_command()
        .args(link.split_whitespace())
        .arg(lib.join("libcuda.so.1"))
        .args(objects))?;
    // cudarc tries this name first, and would find a real driver under it.
    if !lib.join("libcuda.so").is_symlink() {
        symlink("libcuda.so.1", lib.join("libcuda.so"))?;
    }
    Ok(())
}

fn include(path: &Path) -> String {
    format!("#include \"{}\"\n", path.display())
}

/// The files of one kind in a folder. Any change there starts a new build.
fn sources(folder: &str, extension: &str) -> io::Result<Vec<PathBuf>> {
    println!("cargo::rerun-if-changed={folder}");
    let mut paths = Vec::new();
    for entry in fs::read_dir(fs::canonicalize(folder)?)? {
        paths.push(entry?.path());
    }
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}

/// The name in each `extern "C" __global__ void [__launch_bounds__(..)] name(`.
fn kernel_names(source: &str) -> Vec<String> {
    let lines = source.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
    let code = lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
    let name = |declaration: &str| {
        let mut before_parentheses = declaration.split('(').map(|part| {
            part.trim_end().rsplit(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or("")
        });
        before_parentheses.find(|word| !word.starts_with("__")).map(str::to_owned)
    };
    code.split("extern \"C\" __global__").skip(1).filter_map(name).collect()
}

fn run(command: &mut Command) -> io::Result<()> {
    let output = command.output().map_err(|cause| {
        io::Error::other(format!(
            "cannot run the C++ compiler {:?}: {cause}",
            command.get_program()
        ))
    })?;
    for line in String::from_utf8_lossy(&output.stderr).lines() {
        println!("cargo::warning={line}");
    }
    if !output.status.success() {
        return Err(io::Error::other(format!("{command:?} failed")));
    }
    Ok(())
}
