//! The committed header is the one that the sources give.

use std::path::Path;

/// Only definitions keep their tags. With none, nvcc 12 crashes on a `std::vector` of the struct.
fn tidy(line: &str) -> String {
    let line = line.replace("type_)", "type)").replace("type_,", "type,");
    if line.starts_with("typedef struct") || line.starts_with("typedef enum") {
        return line;
    }
    let continued = line.strip_prefix(&" ".repeat(16 + "enum ".len()));
    let line = continued.map_or(line.clone(), |rest| " ".repeat(16) + rest);
    line.replace("struct rankwire_", "rankwire_").replace("enum rankwire_", "rankwire_")
}

#[test]
fn the_header_is_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut raw = Vec::new();
    builder.generate().unwrap().write(&mut raw);
    let lines = String::from_iter(str::from_utf8(&raw).unwrap().split_inclusive('\n').map(tidy));
    let generated = lines.replace("\n\n#define", "\n#define");

    let header = root.join("include/rankwire.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(header).unwrap() == generated,
        "rankwire.h is stale: run `UPDATE_HEADER=1 cargo test -p rankwire-c`"
    );
}
