"""The host group times Tercet's own calls, and the same through autograd."""

from dataclasses import replace

import pytest

import tercet
from tercet.cli.bench import meters, runner, tables
from tercet.cli.bench.cases import select
from tercet.cli.bench.results import Result


@pytest.mark.parametrize("case", select(["host"]), ids=lambda case: case.name)
def test_both_times_are_of_the_same_kernels(monkeypatch, case, device):
    launched = []

    def run_once(call, _device, *, host):
        assert host
        with tercet.record_backends() as plans:
            call()
        launched.append([plan.operator for plan in plans])
        return 25e-6

    monkeypatch.setattr(meters, "median_seconds", run_once)
    measurement = runner.measure(replace(case, device=device.type), case.contenders[0])
    assert measurement.status == "ok", measurement.message
    (operator,), again = launched
    assert again == [operator]
    assert operator.endswith("_backward") == (case.passes == "backward")
    result = Result(case.name, "", "", case.passes, device.type, [measurement])
    assert "25.0 us with autograd" in tables.row(result, None)
