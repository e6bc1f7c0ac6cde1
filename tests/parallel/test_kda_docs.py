"""The samples of the manual's page on KDA across ranks run as written."""

import re
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import tercet

PAGE = Path(__file__).parents[2] / "docs" / "kda-parallel.md"


def run_samples(_):
    """The pool has formed its group already, and keeps it."""
    names = {}
    kept = dict.fromkeys(["init_process_group", "destroy_process_group"], mock.DEFAULT)
    with mock.patch.multiple(dist, **kept), tercet.record_backends() as plans:
        for sample in re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL):
            exec(sample, names)
    return {plan.operator for plan in plans}


def test_samples_run(ranks):
    assert all("kda_backward" in operators for operators in ranks.run(run_samples, on=4))
