"""rankwire as a backend of torch.distributed, beside Gloo."""

from .cells import Cell
from .contestants import Contestant
from .front_end import FrontEnd, Setting
from .through_python import program


def backend(setting: Setting, name: str) -> Contestant:
    (python, *arguments), environment = program(setting, f"torch-{name}", "torch")
    launch = [python, "-m", "torch.distributed.run", f"--nproc-per-node={setting.ranks}"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return Contestant(name, [*launch, *arguments], environment | {"GLOO_SOCKET_IFNAME": "lo"})


def meets_target(cell: Cell) -> bool:
    if not cell.operation.startswith("all-reduce"):
        return (cell.ratio or 0) >= 1
    return (cell.ratio or 0) >= (3 if cell.memory == "host" and cell.bytes > 1 << 20 else 10)


FRONT_END = FrontEnd(
    lambda setting: backend(setting, "rankwire"),
    meets_target,
    lambda setting: [backend(setting, "gloo")],
)
