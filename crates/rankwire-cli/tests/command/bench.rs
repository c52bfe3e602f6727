use crate::{cells, fails, rankwire, succeeds};

#[test]
fn every_operation_checks_out_as_threads_and_as_processes() {
    let help = succeeds(rankwire("bench --help").output().unwrap());
    let (_, listed) = help.split_once("[possible values: ").unwrap();
    let operations: Vec<_> = listed[..listed.find(']').unwrap()].split(", ").collect();
    assert!(operations.contains(&"all-reduce"));
    for ranks in ["--ranks 3 --threads", "--ranks 2"] {
        let words = format!(
            "bench {} {ranks} --sizes 12 --edges 3 --batches 1 --json",
            operations.join(",")
        );
        let cells = cells(rankwire(&words).output().unwrap());
        for &operation in &operations {
            let cell = cells.iter().find(|cell| cell["operation"] == operation).unwrap();
            assert!(cell["us"].as_f64().unwrap() > 0.0, "{cell}");
        }
    }
}

#[test]
fn sizes_and_names_are_read_as_people_type_them() {
    let mut command = rankwire("bench All-Reduce --memory HOST --interface own --batches 1 --json");
    let cells = cells(command.args(["--sizes", "8, 1k,2 KiB,1MB"]).output().unwrap());
    let sizes: Vec<_> = cells.iter().map(|cell| cell["bytes"].as_u64().unwrap()).collect();
    assert_eq!(sizes, [8, 1024, 2048, 1 << 20]);
}

#[test]
fn bad_input_names_its_cause() {
    for (words, cause) in [
        ("--sizes 7", "multiple of 4"),
        ("--sizes lots", "such as 8, 64K"),
        ("--sizes 1T", "the limit is 16 GiB"),
        ("--ranks 0", "0 ranks"),
        ("--ranks 100000", "512"),
        ("--ranks 3 --threads 2", "cannot be split"),
    ] {
        fails(&mut rankwire(&format!("bench broadcast {words}")), cause);
    }
    fails(rankwire("bench barrier").env("RANKWIRE_TIMEOUT", "soon"), "RANKWIRE_TIMEOUT=\"soon\"");
    fails(rankwire("bench barrier --memory gpu").env("CUDA_VISIBLE_DEVICES", ""), "no GPU");
}
