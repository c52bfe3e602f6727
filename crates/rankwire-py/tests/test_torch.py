"""Runs the scenarios of torch_ranks.py under torchrun."""

import sys

import pytest
from conftest import HERE, launch, needs_gpu

RANKS = 3
SCENARIOS = [
    "reductions_match_gloo",
    "collectives_match_the_model",
    "objects_travel",
    "messages_pass_collectives",
    "groups_errors_and_timeouts",
    "training_matches_gloo",
    "another_world_can_follow",
    "exit_does_not_wait_for_a_call_that_nobody_answers",
]


def torchrun(*arguments, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", RANKS]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return launch(
        *command, HERE / "torch_ranks.py", *arguments, GLOO_SOCKET_IFNAME="lo", **environment
    )


@pytest.mark.parametrize("hosts", ["0", "0,1,0"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_scenarios(device, hosts, tmp_path):
    output = torchrun(device, *SCENARIOS, RANKWIRE_HOSTS=hosts, SUITE_STORE=str(tmp_path / "store"))
    assert output.count(" passed\n") == RANKS * len(SCENARIOS)


@pytest.mark.parametrize("hosts", ["0", "0,1,0"])
def test_a_death_is_an_error(hosts):
    output = torchrun("cpu", "a_death_is_an_error", RANKWIRE_HOSTS=hosts, RANKWIRE_LOST_AFTER="5")
    assert output.count(" passed\n") == RANKS - 1
