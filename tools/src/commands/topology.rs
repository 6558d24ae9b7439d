//! `ferrolane explain --topology`: the paths of a machine, which need not be this one.

use std::path::Path;

use anyhow::{Context, Result};
use ferrolane::topology::{Distance, Explanation, Machine};

use crate::common::output::{print, print_json, print_table};

/// With no file, it is this machine.
pub(super) fn run(file: Option<&Path>, json: bool) -> Result<()> {
    let machine = match file {
        Some(file) => Machine::from_lstopo_file(file)
            .with_context(|| format!("cannot read {}", file.display()))?,
        None => Machine::live(),
    };
    let explanation = machine.explain();
    if json {
        return print_json(&explanation);
    }
    let name = file.map_or("This machine".into(), Path::to_string_lossy);
    let (gpus, adapters) = (machine.gpus.len(), machine.adapters.len());
    print(format_args!("{name}: NVIDIA GPUs: {gpus}, RDMA adapters: {adapters}"))?;
    print_gpus(&explanation)?;
    print_matrix(&explanation)?;
    if !explanation.assumptions.is_empty() {
        print(format_args!("\nAssumed\n  {}", explanation.assumptions.join("\n  ")))?;
    }
    Ok(())
}

fn print_gpus(explanation: &Explanation) -> Result<()> {
    let rows = explanation.gpus.iter().enumerate().map(|(number, gpu)| {
        let adapters = Vec::from_iter(gpu.adapters.iter().map(ToString::to_string));
        let reach = gpu.adapter_distance.zip(gpu.adapter_gb_s);
        [
            number.to_string(),
            gpu.pci.to_string(),
            gpu.name.clone(),
            gpu.numa_node.map_or("?".into(), |node| node.to_string()),
            format!("{} {:.0}", gpu.host_path, gpu.host_gb_s),
            if adapters.is_empty() { "none".into() } else { adapters.join("\n") },
            match reach {
                Some((far @ Distance::Sockets, gb_s)) => {
                    format!("{gb_s:.0}, {far}, so staged through the host")
                }
                Some((distance, gb_s)) => format!("{gb_s:.0}, {distance}"),
                None => String::new(),
            },
        ]
    });
    let header = ["GPU", "PCI", "NAME", "NUMA", "TO HOST", "ADAPTERS", "TO AN ADAPTER"];
    print_table("GPUs, with rates in GB/s", header, rows)
}

/// Its lines are never wrapped, so that the columns stay readable with 16 GPUs.
fn print_matrix(explanation: &Explanation) -> Result<()> {
    let count = explanation.gpus.len();
    if count < 2 {
        return Ok(());
    }
    let mut rows = vec![Vec::from_iter((0..count).map(|number| number.to_string()))];
    for (number, pairs) in explanation.pairs.chunks(count - 1).enumerate() {
        let cells = pairs.iter().map(|pair| format!("{} {:.0}", pair.path, pair.gb_s));
        rows.push_mut(cells.collect()).insert(number, "-".into());
    }
    let width = rows.iter().flatten().map(String::len).max().unwrap_or_default();
    print("\nFrom the GPU of each row to that of each column: the path, and its rate in GB/s")?;
    for (at, row) in rows.iter().enumerate() {
        let name = at.checked_sub(1).map_or("GPU".into(), |number| number.to_string());
        let cells = String::from_iter(row.iter().map(|cell| format!("  {cell:width$}")));
        print(format_args!("  {name:3}{}", cells.trim_end()))?;
    }
    Ok(())
}
