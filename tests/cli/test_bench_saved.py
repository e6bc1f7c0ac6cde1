"""``tercet bench --markdown`` and ``--merge``, over the files of several runs."""

import json
from pathlib import Path

import pytest

from tercet.cli import main
from tercet.cli.bench.results import Ceilings, Measurement, Result, Run


@pytest.fixture
def save(tmp_path):
    def save(date, torch, ceilings, seconds, *names, **figures):
        measurements = [Measurement("tercet", "", "ok", seconds=seconds, **figures)]
        results = [Result(n, n.split("-")[0], "", "forward", "cuda", measurements) for n in names]
        path = tmp_path / date
        path.write_text(Run(date, {"PyTorch": torch}, {"cuda": ceilings}, results).to_json())
        return str(path)

    return save


@pytest.fixture
def files(save):
    return (
        save("1", "2.1", Ceilings("card", 7, 4), 1, "kl-gone", "kl-target", "topk-h64-8k"),
        save("2", "2.2", Ceilings("card", 8, 3), 2, "topk-h64-8k", "kl-teacher"),
    )


def merged(capsys, *argv):
    assert main(["bench", *argv]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_last_file_wins_and_cases_keep_their_order(files, capsys, tmp_path):
    run = merged(capsys, "--merge", *files)
    times = [(result["name"], result["measurements"][0]["seconds"]) for result in run["results"]]
    assert times == [("topk-h64-8k", 2), ("kl-teacher", 2), ("kl-target", 1), ("kl-gone", 1)]
    assert (run["date"], run["versions"]) == ("1 / 2", {"PyTorch": "2.1 / 2.2"})
    assert Ceilings(**run["ceilings"]["cuda"]) == Ceilings("card", 8, 4)

    (tmp_path / "all").write_text(json.dumps(run))
    assert merged(capsys, "--merge", str(tmp_path / "all"), files[1]) == run


def test_names_choose_among_saved_cases(files, capsys):
    assert main(["bench", "kl", "--markdown", *files]) == 0
    markdown = capsys.readouterr().out
    assert (markdown.count("**kl**"), markdown.count("| kl-"), markdown.count("topk")) == (1, 3, 0)
    assert main(["bench", "mhc", "--markdown", *files]) == 2
    assert "no saved case or group is named 'mhc'" in capsys.readouterr().err


def test_two_cards_are_not_mixed(files, save, capsys):
    other = save("3", "2.2", Ceilings("another", 8, 3), 2, "kl-teacher")
    assert main(["bench", "--markdown", *files, other]) == 2
    assert "must share their cuda device" in capsys.readouterr().err


def test_overlap_is_reported(save, capsys):
    path = save("1", "2.1", Ceilings("card", 7, 4), 1, "forward-indexed", overlap=0.8)
    assert main(["bench", "--markdown", path]) == 0
    assert "- forward-indexed: neighbouring queries share 80%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"seconds": 1', '"seconds": NaN', "/results/0/measurements/0/seconds cannot be NaN"),
        ('"seconds": 1', '"seconds": "1"', 'seconds cannot be "1"'),
        ('"seconds": 1', '"seconds": -1', "seconds cannot be -1"),
        ('"seconds"', '"secs"', "secs cannot be 1"),
        ('"ok"', '"OK"', 'status cannot be "OK"'),
        ('"kl"', "null", "title cannot be null"),
        ('"shape": "",', "", "'shape'"),
        ('"flops_per_second": 7', '"flops_per_second": 0', "a ceiling of card is 0"),
        ('"measurements": [', '"measurements": [,', "line 22"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(files, capsys, old, new, cause):
    path = Path(files[0])
    path.write_text(path.read_text().replace(old, new, 1))
    assert main(["bench", "--markdown", files[0]]) == 2
    assert cause in capsys.readouterr().err
