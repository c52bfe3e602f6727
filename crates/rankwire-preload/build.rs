//! Finds out which binary interface the `mpicc` on the PATH compiles for.

use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(mpich, large_counts)");
    let Some(mpicc) = find_mpicc() else {
        println!("cargo::warning=no mpicc is on the PATH, so this preload will refuse to run");
        return;
    };
    let header = read_header(&mpicc).unwrap_or_default();
    let value = |name| {
        header.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#define", defined, value, ..] if defined == name => Some(value),
            _ => None,
        })
    };
    let family = if value("OPEN_MPI").is_some() {
        "Open MPI"
    } else if value("MPICH_NAME").or(value("MPICH_VERSION")).is_some() {
        println!("cargo::rustc-cfg=mpich");
        "MPICH"
    } else {
        println!(
            "cargo::warning={} has no mpi.h of Open MPI or MPICH, so this preload will refuse to run",
            mpicc.display()
        );
        return;
    };
    println!("cargo::rustc-env=RANKWIRE_BUILT_FOR={family}");
    if value("MPI_VERSION").and_then(|version| version.parse().ok()) >= Some(4) {
        println!("cargo::rustc-cfg=large_counts");
    }
}

/// Watches every folder in which a change could make it another one.
fn find_mpicc() -> Option<PathBuf> {
    let watch = |folder: &Path| println!("cargo::rerun-if-changed={}", folder.display());
    println!("cargo::rerun-if-env-changed=PATH");
    let found = std::env::split_paths(&std::env::var_os("PATH")?)
        .filter(|folder| folder.is_absolute() && folder.is_dir())
        .inspect(|folder| watch(folder))
        .map(|folder| folder.join("mpicc"))
        .find(|mpicc| mpicc.is_file())?;
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(follow(&found), follow)
        .for_each(|link| link.parent().into_iter().for_each(watch));
    Some(found)
}

/// This needs no compiler, which a wrapper from a binary package may lack.
fn read_header(mpicc: &Path) -> Option<String> {
    let shown = String::from_utf8(Command::new(mpicc).arg("-show").output().ok()?.stdout).ok()?;
    let named = shown.split_whitespace().filter_map(|word| word.strip_prefix("-I"));
    let mut folders = named
        .map(|folder| folder.trim_matches('"').into())
        .chain([mpicc.parent()?.join("../include")]);
    folders.find_map(|folder: PathBuf| std::fs::read_to_string(folder.join("mpi.h")).ok())
}
