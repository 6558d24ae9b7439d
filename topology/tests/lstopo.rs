//! What is made of `lstopo`'s files, good and bad.

use std::fs;

use ferrolane_topology::{
    Distance, Error, Explanation, Machine,
    Path::{self, Network, NvLink, NvSwitch, Pcie},
};

fn xml(name: &str) -> String {
    fs::read_to_string(format!("{}/tests/machines/{name}.xml", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn explain(xml: &str) -> Explanation {
    Machine::from_lstopo(xml).unwrap().explain()
}

fn refusal(xml: &str) -> String {
    Machine::from_lstopo(xml).unwrap_err().to_string()
}

/// From the first GPU to each other one, in whole GB/s.
fn first_row(it: &Explanation) -> Vec<(Path, u32)> {
    let row = it.gpus[1..].iter().map(|to| it.pair(it.gpus[0].pci, to.pci).unwrap());
    row.map(|pair| (pair.path, pair.gb_s.round() as u32)).collect()
}

/// The buses of each GPU's adapters.
fn adapters(it: &Explanation) -> Vec<Vec<u8>> {
    it.gpus.iter().map(|gpu| gpu.adapters.iter().map(|pci| pci.bus).collect()).collect()
}

#[test]
fn each_pair_takes_its_fastest_path() {
    for (name, expected) in [
        ("one_gpu", &[][..]),
        ("pcie_only", &[(Pcie, 25), (Network, 25), (Network, 25)]),
        ("nvlink_pairs", &[(NvLink, 238), (Pcie, 25), (Pcie, 25)]),
        ("nvswitch", &[(NvSwitch, 357); 3]),
        ("four_adapters", &[(NvLink, 357)]),
    ] {
        assert_eq!(first_row(&explain(&xml(name))), expected, "{name}");
    }
    let blackwell = explain(&xml("four_adapters").replace("10de:2330", "10de:2941"));
    assert_eq!((first_row(&blackwell)[0], blackwell.gpus[0].host_path), ((NvSwitch, 714), NvLink));
    let no_adapters = xml("pcie_only").replace("0207 [15b3", "0108 [144d").replace("osdev_", "x");
    assert_eq!(first_row(&explain(&no_adapters)), [(Pcie, 25), (Pcie, 12), (Pcie, 12)]);
    let gpu = &explain(&xml("one_gpu")).gpus[0];
    assert_eq!((gpu.host_path, gpu.host_gb_s.round(), gpu.numa_node), (NvLink, 357.0, Some(0)));
}

#[test]
fn a_narrow_bridge_limits_only_what_crosses_it() {
    let bridge = r#"0000:10:00.0" pci_link_speed=""#;
    let narrow = xml("pcie_only").replace(&format!("{bridge}31.507692"), &format!("{bridge}7.88"));
    let it = explain(&narrow);
    assert_eq!((it.gpus[0].host_gb_s.round(), first_row(&it)[0]), (6.0, (Pcie, 25)));
    assert!(it.assumptions.concat().contains("a bridge above it states only 7.9 GB/s"));
}

#[test]
fn what_the_nvlink_matrix_leaves_out_is_assumed() {
    let two_rows = xml("nvlink_pairs").replace("10de:20b5", "10de:20b0");
    let it = explain(&two_rows.replace("PCIDev:14 PCIDev:15", "PCIDev:98 PCIDev:99"));
    assert_eq!(it.pair(it.gpus[2].pci, it.gpus[3].pci).unwrap().path, NvLink);
    assert!(it.assumptions.concat().contains("0000:22:00.0: NVLink is not stated"));

    let mut mixed = Machine::from_lstopo(&xml("nvswitch")).unwrap();
    (mixed.gpus[1].device_id, mixed.gpus[1].nvlinks) = (0x1eb8, None);
    assert_ne!(first_row(&mixed.explain())[0].0, NvSwitch, "a T4 has no NVLink");

    let grace = explain(&xml("one_gpu").replace("450000", "0"));
    assert_eq!(grace.gpus[0].host_path, NvLink);
    assert!(grace.assumptions.concat().contains("C2C is not stated"));
}

#[test]
fn an_adapter_on_another_node_is_reached_by_staging() {
    let mut machine = Machine::from_lstopo(&xml("pcie_only")).unwrap();
    machine.adapters.remove(0);
    let gpu = &machine.explain().gpus[0];
    assert_eq!(gpu.adapter_distance, Some(Distance::Sockets));
    assert_eq!(gpu.adapter_gb_s, Some(gpu.host_gb_s * 0.9));
}

#[test]
fn a_gpus_adapters_add_up_as_far_as_its_link_allows() {
    let mut machine = Machine::from_lstopo(&xml("four_adapters")).unwrap();
    let mut with_each_at = |gb_s| {
        machine.adapters.iter_mut().for_each(|adapter| adapter.network_gb_s = Some(gb_s));
        machine.explain().gpus[0].adapter_gb_s.unwrap().round()
    };
    // The GPU has sixteen lanes of PCIe 5.
    assert_eq!([5.0, 100.0].map(&mut with_each_at), [18.0, 50.0]);
}

#[test]
fn each_gpu_gets_its_nearest_adapters() {
    let of = |name| adapters(&explain(&xml(name)));
    assert_eq!(of("one_gpu"), [[0; 0]]);
    assert_eq!(of("pcie_only"), [[0x13], [0x13], [0x23], [0x23]]);
    assert_eq!(of("nvlink_pairs"), [[0x13], [0x14], [0x23], [0x24]]);
    assert_eq!(of("nvswitch"), [[0x12], [0x22], [0x42], [0x52]]);
    assert_eq!(of("four_adapters"), [[0x12, 0x13, 0x14, 0x15], [0x22, 0x23, 0x24, 0x25]]);
}

#[test]
fn equally_near_adapters_are_shared_out_evenly() {
    let spread = |counts: Vec<usize>| counts.iter().max().unwrap() - counts.iter().min().unwrap();
    for (gpus, count) in (1..9).flat_map(|gpus| (1..9).map(move |count| (gpus, count))) {
        let devices = String::from_iter((0..gpus + count).map(|bus| {
            let ids = if bus < gpus { "0302 [10de:26b9]" } else { "0200 [1d0f:efa1]" };
            format!(r#"<object type="PCIDev" pci_busid="0:{bus:x}:0.0" pci_type="{ids}"/>"#)
        }));
        let xml = format!(r#"<topology version="2.0"><object type="Machine">{devices}</object>"#);
        let given = adapters(&explain(&(xml + "</topology>")));
        let users = |bus| given.iter().filter(|own| own.contains(&bus)).count();
        assert_eq!(given.concat().len(), gpus.max(count).into(), "{given:?}");
        assert!(spread(given.iter().map(Vec::len).collect()) <= 1, "{given:?}");
        assert!(spread((gpus..gpus + count).map(users).collect()) <= 1, "{given:?}");
    }
}

#[test]
fn a_gpu_with_no_adapter_of_its_own_takes_the_least_used() {
    let mut machine = Machine::from_lstopo(&xml("nvlink_pairs")).unwrap();
    machine.adapters.drain(..2);
    machine.gpus.drain(..1);
    machine.gpus.truncate(2);
    let it = machine.explain();
    assert_eq!(adapters(&it), [[0x23], [0x24]]);
    assert_eq!(it.gpus[0].adapter_distance, Some(Distance::Node));
}

#[test]
fn what_is_assumed_is_said() {
    let assumed = |name| explain(&xml(name)).assumptions.join("\n");
    assert_eq!(assumed("one_gpu"), "");
    assert!(!assumed("nvswitch").contains("NVLink"));
    assert!(assumed("four_adapters").contains("Each GPU: NVLink is not stated; its model"));
    for words in ["to have none", "GPU at 0000:22:00.0: the PCIe rate is that of an idle", "Peer"] {
        assert!(assumed("pcie_only").contains(words), "{}", assumed("pcie_only"));
    }
}

#[test]
fn a_file_may_be_saved_on_windows() {
    let xml = xml("nvswitch");
    assert_eq!(explain(&format!("\u{feff}{}", xml.replace('\n', "\r\n"))), explain(&xml));
}

#[test]
fn a_file_that_is_cut_off_anywhere_says_so() {
    let xml = xml("one_gpu");
    for len in 1..xml.trim_end().len() {
        let error = Machine::from_lstopo(&xml[..len]).unwrap_err();
        assert!(matches!(error, Error::CutOff { .. }), "at {len}: {error}");
    }
}

#[test]
fn each_fault_is_named() {
    let good = xml("nvlink_pairs");
    let deep = format!(r#"<topology version="2.0">{}"#, "<object>".repeat(100_000));
    for (xml, words) in [
        (String::new(), "no topology: it is empty"),
        (r#"{"gpus": []}"#.into(), "no topology: it is not XML"),
        ("<system version=\"1\"/>".into(), "starts with <system>"),
        (r#"<topology version="2.0"/>"#.into(), "describes no machine"),
        (good.replace(r#" version="3.0""#, ""), "version 1;"),
        (good.replace("3.0", "4.0"), "version 4.0;"),
        (good.replace("0000:12:00.0", "0000:11:00.0"), "a second device has the address"),
        (good.replace("0000:12:00.0", "twelve"), r#"line 11: pci_busid="twelve""#),
        (good.replace("31.507692", "NaN"), "pci_link_speed"),
        (good.replacen("300000 ", "", 1), "15 NVLink rates for 4 ends"),
        (good.replacen("300000", "-1", 1), "`-1` is no number"),
        (good.replacen("</object>", "</thing>", 1), "</thing>"),
        (good.repeat(2), "more after"),
        (deep, "nested"),
    ] {
        assert!(refusal(&xml).contains(words), "{words}: {}", refusal(&xml));
    }
}

#[test]
fn entities_are_refused() {
    let good = xml("nvswitch");
    let declaring = |entity| good.replace(r#"SYSTEM "hwloc2.dtd""#, &format!("[{entity}]"));
    for xml in [
        declaring(r#"<!ENTITY a "aa"><!ENTITY b "&a;&a;">"#),
        declaring(r#"<!ENTITY a SYSTEM "one_gpu.xml">"#),
        good.replace("mlx5_0", "&a;"),
        good.replace("225000", "&a;"),
    ] {
        assert!(refusal(&xml).contains("never expanded"), "{}", refusal(&xml));
    }
    let escaped = Machine::from_lstopo(&good.replace("mlx5_0", "a&amp;b")).unwrap();
    assert_eq!(escaped.adapters[0].name.as_deref(), Some("a&b"));
}
