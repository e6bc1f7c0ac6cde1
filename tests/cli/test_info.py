"""``tercet info``."""

import torch

import tercet
from tercet.cli import info, main


def test_shows_versions_devices_and_backends(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert tercet.__version__ in out
    assert torch.__version__ in out
    assert f"{torch.get_num_threads()} thread" in out
    assert out.count("cuda:") == torch.cuda.device_count()
    assert out.count("not built") == 3 - len(tercet.built_backends())


def test_says_what_a_build_without_nvcc_lacks(monkeypatch, capsys):
    monkeypatch.setattr(info, "built_backends", lambda: ("cpu",))
    main(["info"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "not built" in line] == ["sm90", "cuda"]
    assert "nvcc" in lines[-1]


def test_says_why_built_gpu_backends_cannot_run(monkeypatch, capsys):
    for module in (tercet, info):
        monkeypatch.setattr(module, "built_backends", lambda: ("sm90", "cuda", "cpu"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    main(["info"])
    assert "Only the cpu backend can run here" in capsys.readouterr().out
