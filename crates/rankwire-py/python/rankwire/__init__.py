"""Checked, fast communication between the threads, processes and GPUs of a simulation.

Ranks call collectives on a `Group`, with NumPy, CuPy or torch arrays. `join` or `threads` gives
the first one. For `torch.distributed`, import `rankwire.torch`.
"""

from ._errors import Error, Gone, Invalid, Mismatch, NoGpu, OutOfMemory, Refused, Timeout
from ._frameworks import located
from ._native import (
    CUDA_HEADER,
    Buffer,
    Collective,
    Graph,
    Grid,
    Group,
    Halo,
    Hub,
    Paths,
    Random,
    Receiver,
    Receiving,
    Request,
    Sender,
    Sending,
    Signals,
    Strided,
    __version__,
    while_waiting,
)
from ._world import Cluster, join, threads

__all__ = [
    "CUDA_HEADER",
    "Buffer",
    "Cluster",
    "Collective",
    "Error",
    "Gone",
    "Graph",
    "Grid",
    "Group",
    "Halo",
    "Hub",
    "Invalid",
    "Mismatch",
    "NoGpu",
    "OutOfMemory",
    "Paths",
    "Random",
    "Receiver",
    "Receiving",
    "Refused",
    "Request",
    "Sender",
    "Sending",
    "Signals",
    "Strided",
    "Timeout",
    "__version__",
    "join",
    "located",
    "threads",
    "while_waiting",
]
