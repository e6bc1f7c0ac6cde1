"""The benchmark's case for a shard of KDA, at a small size."""

from dataclasses import replace

from tercet.cli.bench import kda_shard, meters
from tercet.cli.bench.runner import measure


def test_the_shard_and_the_plain_call_pass_one_check(device, monkeypatch):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)
    case = next(kda_shard.cases())
    case = replace(case, shape=replace(case.shape, tokens=70, heads=3), device=device.type)
    for contender in case.contenders:
        found = measure(case, contender)
        assert (found.status, found.message) == ("ok", ""), contender
        assert "d_a_log" in found.errors
