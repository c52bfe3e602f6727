//! The committed header is the one that the sources give.

use std::path::Path;

#[test]
fn the_header_is_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    // `type` is a keyword only in Rust.
    let generated = String::from_utf8(generated).unwrap().replace("type_)", "type)");
    let (generated, header) =
        (generated.replace("type_,", "type,"), root.join("include/rankwire.h"));
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(header).unwrap() == generated,
        "rankwire.h is stale: run `UPDATE_HEADER=1 cargo test -p rankwire-c`"
    );
}
