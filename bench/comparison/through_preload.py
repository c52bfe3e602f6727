"""The comparison's own MPI program, unchanged, under the preload."""

from dataclasses import replace

from .cells import Cell
from .contestants import CACHE, ROOT, Contestant, host_peers, run
from .front_end import FrontEnd, Setting
from .gpu import gpu_peers

LIBRARY = "librankwire_preload.so"


def ours(setting: Setting) -> Contestant:
    """Open MPI 5's program, with the settings of that peer."""
    if setting.memory == "host":
        prefix, plain = CACHE / "openmpi-5", next(host_peers(setting.ranks))
    else:
        peers = gpu_peers(setting.ranks, False, setting.gpu_peers)
        prefix = setting.gpu_peers or CACHE / "gpu"
        plain = next(peer for peer in peers if peer.name == "openmpi 5 smcuda")
    library = (setting.built or ROOT / ".cache").resolve() / "preload" / LIBRARY
    if not setting.built:
        run(ROOT / "scripts" / "build-preload", prefix, library)
    launcher, *arguments = plain.command
    return replace(plain, command=[launcher, "-x", f"LD_PRELOAD={library}", *arguments])


def meets_target(cell: Cell) -> bool:
    native = cell.rust_us or 0
    return cell.ours_us <= native + max(0.1 * native, 0.03)


FRONT_END = FrontEnd(ours, meets_target, blocks=True)
