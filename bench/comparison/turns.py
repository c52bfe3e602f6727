"""Runs rankwire and then each peer on the same cases, and gathers what they print."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from tempfile import NamedTemporaryFile

from .cells import ENOUGH, FRONT_END, OURS, Record
from .contestants import Contestant

# Gives the environment in which contestants run, for as long as it is entered.
Venue = Callable[[], AbstractContextManager[dict[str, str]]]


def cases_of(records: list[Record]) -> list[str]:
    """The contents of the files that peers are given, as bench/peers/cases.h reads them.

    Graphs have a file of their own, as NCCL's other calls are slower once it has been captured.
    """
    files: dict[bool, dict[str, None]] = {}
    for r in records:
        size = r["edge"] or r["bytes"]
        line = f"{r['operation']} {r['element']} {size} {r['mode']} {r['offset']} {r['skew']}\n"
        if not r["operation"].startswith("exact"):
            files.setdefault(r["mode"] == "graph", {})[line] = None
    return ["".join(lines) for lines in files.values()]


class Turns(ExitStack):
    def __init__(self, venue: Venue, timeout: float) -> None:
        super().__init__()
        self.venue, self.timeout = venue, timeout
        self.environment = self.enter_context(venue())
        # Each is a name and its cases, which are not tried again.
        self.failures: set[tuple[str, str]] = set()

    def round(self, ours: Contestant, operations: str, peers: list[Contestant]) -> list[Record]:
        output, _ = self.run(ours, [operations])
        records = [record | {"name": OURS} for record in json.loads(output)]
        for cases in cases_of(records):
            for peer in peers:
                if (peer.name, cases) not in self.failures:
                    records += self.peers_turn(peer, cases)
        return records

    def peers_turn(self, peer: Contestant, cases: str) -> list[Record]:
        """A peer that fails or hangs keeps the cells that it finished."""
        with NamedTemporaryFile("w") as file:
            file.write(cases)
            file.flush()
            output, succeeded = self.run(peer, [file.name, str(ENOUGH)])
        if not succeeded:
            self.failures.add((peer.name, cases))
            # A client that is killed among its kernels can spoil an MPS server for the others.
            self.close()
            self.environment = self.enter_context(self.venue())
        # Whatever follows the last line's end was cut off.
        records = [json.loads(line) for line in output.split("\n")[:-1] if line.startswith("{")]
        return [r | {"name": f"{peer.name} {r.get('variant', '')}".strip()} for r in records]

    def run(self, contestant: Contestant, words: list[str]) -> tuple[str, bool]:
        """What it printed, and whether it succeeded."""
        print(f"  {contestant.name}", file=sys.stderr)
        command = ["timeout", "--kill-after=5", str(self.timeout), *contestant.command, *words]
        settings = os.environ | contestant.environment | self.environment
        done = subprocess.run(command, check=False, env=settings, stdout=subprocess.PIPE, text=True)
        if done.returncode != 0:
            problem = f"{contestant.name} ended with status {done.returncode}"
            if contestant.name in (OURS, FRONT_END):
                sys.exit(problem)
            print(f"  {problem}", file=sys.stderr)
        return done.stdout, done.returncode == 0
