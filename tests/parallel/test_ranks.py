"""The pool of processes that the other tests here rely on."""

import os
import threading

import pytest
import torch
import torch.distributed as dist


def sum_of_ranks(group, device="cpu"):
    total = torch.tensor(float(dist.get_rank()), device=device)
    dist.all_reduce(total, group=group)
    return group.rank(), total.item()


def fail_on_the_last_rank(group):
    assert group.rank() + 1 < group.size(), "the last rank"
    dist.barrier(group)


def die_or_hang(group):
    if group.rank() == 0:
        os._exit(1)
    threading.Event().wait()


@pytest.mark.parametrize(("on", "size", "total"), [(2, 2, 1), (4, 4, 6), ((1, 3), 2, 4)])
def test_results_come_in_the_order_of_the_group(ranks, device, on, size, total):
    assert ranks.run(sum_of_ranks, device, on=on) == [(rank, total) for rank in range(size)]


def test_a_failure_shows_its_traceback_and_the_pool_recovers(ranks):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 3 raised.*Error: the last rank"):
        ranks.run(fail_on_the_last_rank, on=(1, 3))
    assert ranks.run(sum_of_ranks, on=(1, 3)) == [(0, 4), (1, 4)]


def test_dead_and_silent_ranks_are_reported(ranks):
    ranks.run(sum_of_ranks, on=2)  # so that importing this file does not count as silence
    assert [x.kind for x in ranks.attempt(die_or_hang, on=2, timeout=2)] == ["died", "hung"]
