"""rankwire through its C interface. With --built, the folder's c/ is a prefix to build against."""

from .cells import Cell
from .contestants import AS_FAST_AS_RUST, CACHE, ROOT, SOURCES, Contestant, is_stale, run
from .front_end import FrontEnd, Setting

ALLOWED_US = 0.020
# The share by which two timings of one long call differ anyway, as in the verdicts against peers.
NOISE = 0.05


def contestant(setting: Setting) -> Contestant:
    prefix = setting.built.resolve() / "c" if setting.built else CACHE.parent / "c"
    if not setting.built:
        run(ROOT / "scripts" / "install-c", prefix)
    program, lib = prefix / f"through_c_{setting.memory}", prefix / "lib"
    if is_stale(program) or (lib / "librankwire.so").stat().st_mtime > program.stat().st_mtime:
        compiler = {
            "host": ["c++", *AS_FAST_AS_RUST],
            "gpu": ["nvcc", "-arch=native", "-x", "cu"],
        }[setting.memory]
        flags = ["-std=c++20", "-O3", f"-I{prefix}/include", f"-L{lib}", "-lrankwire"]
        run(
            *compiler, SOURCES / "through_c.cpp", *flags, "-Xlinker", f"-rpath={lib}", "-o", program
        )
    launch = [str(setting.rankwire), "run", "-n", str(setting.ranks), "--"]
    return Contestant("C", [*launch, str(program)])


def meets_target(cell: Cell) -> bool:
    assert cell.rust_us is not None
    return cell.ours_us - cell.rust_us <= max(ALLOWED_US, NOISE * cell.rust_us)


FRONT_END = FrontEnd(contestant, meets_target)
