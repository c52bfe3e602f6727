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

/// The value of `key` in each cell, on 3 ranks.
fn column(words: &str, key: &str) -> Vec<serde_json::Value> {
    let words = format!("bench {words} --ranks 3 --threads --batches 1 --json");
    cells(rankwire(&words).output().unwrap()).iter().map(|cell| cell[key].clone()).collect()
}

#[test]
fn sums_are_timed_on_each_element_and_copies_once() {
    let words = "all-reduce-arrays,broadcast --elements f64,bf16,i32 --sizes 1006 --interface own";
    assert_eq!(column(words, "element"), ["f64", "bf16", "i32", "f32"]);
    let words = "reduce-scatter --elements f64,bf16 --sizes 2,1006 --interface buffer --offset 1";
    assert_eq!(column(words, "bytes"), [8, 1000, 2, 1006]);
}

#[test]
fn arrays_can_start_unaligned() {
    assert_eq!(column("all-to-all,halo-3d --sizes 44 --edges 3 --offset 3", "offset"), [3; 4]);
}

#[test]
fn counts_can_be_skewed_down_to_nothing() {
    let varying = "all-gather-varying,gather-varying,scatter-varying,all-to-all-varying,migrate";
    assert_eq!(column(&format!("{varying} --sizes 92 --skew 5 --offset 1"), "skew"), [5; 10]);
    assert_eq!(column("gather --sizes 92 --skew 5 --interface own", "skew"), [1]);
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
        ("--sizes 7", "multiple of 2"),
        ("--elements f8", "f32, f64, bf16, i32"),
        ("--elements bf16 --ranks 9 --threads", "at most 8 ranks"),
        ("--offset 1.5", "--offset"),
        ("--skew 0", "0 is not in 1.."),
        ("--mode graph", "--mode graph needs --memory gpu"),
        ("--mode graph --memory gpu --synchronize", "cannot go with --synchronize"),
        ("--mode overlapped --memory gpu", "none of these operations"),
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
