"""What the comparison needs to know of a way to call rankwire, other than from Rust."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from .cells import Cell
from .contestants import Contestant


@dataclass
class Setting:
    memory: str
    ranks: int
    # The built command.
    rankwire: Path
    gpu_peers: Path | None
    # A folder with what a front end would otherwise build, for a machine that has no Rust.
    built: Path | None


@dataclass
class FrontEnd:
    # A program that prints records as the peers do.
    contestant: Callable[[Setting], Contestant]
    meets_target: Callable[[Cell], bool]
    # None if they are those of the Rust interface.
    peers: Callable[[Setting], Iterable[Contestant]] | None = None
    # On a GPU, its calls return with their results, and so Rust's are timed with a synchronize.
    blocks: bool = False
