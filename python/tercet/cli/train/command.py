"""Turns the arguments into a run."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch

from tercet._library import __version__
from tercet.cli.errors import UserError
from tercet.cli.files import check_writable
from tercet.cli.train import checkpoint
from tercet.cli.train.data import Windows
from tercet.cli.train.device import choose_device, running_on
from tercet.cli.train.loop import train
from tercet.cli.train.report import LOG_FORMAT, Report
from tercet.cli.train.settings import SIZES, STEPS, Settings
from tercet.cli.train.text import python_text, read_text
from tercet.cli.train.trainer import Trainer
from tercet.cli.train.world import Place, joined

_OVERRIDES = ("context", "batch", "topk", "learning_rate", "warm_up_steps", "seed")


def run(args: Namespace) -> None:
    """Trains as ``args`` say. Whatever can be refused is refused before meeting other ranks."""
    place = Place.from_environment()
    device, description = choose_device(args.device, args.backend, place.local_rank)
    size = args.size or ("large" if device.type == "cuda" else "small")
    given = {name: value for name in _OVERRIDES if (value := getattr(args, name)) is not None}
    settings, steps = replace(SIZES[size], **given), args.steps or STEPS[size]
    if args.backend == "sm90":
        _check_sm90(device, size)
    _check_ranks(args, place, settings)
    outputs = [path for path in (args.checkpoint, args.log) if path]
    for output in outputs:
        others = [path for path in (*args.text, *outputs) if path is not output]
        if os.path.realpath(output) in map(os.path.realpath, others):
            raise UserError(f"the text, --checkpoint and --log must differ, got {output} twice")

    report = Report(args.log, silent=place.rank > 0)
    with running_on(device, args.deterministic):
        windows = _windows(args, settings, device, report)
        backend = None if args.backend == "auto" else args.backend
        trainer = Trainer(settings, windows, device, backend)
        _describe(trainer, report)
        report.fact("device", description)
        path = None if args.no_checkpoint else args.checkpoint or checkpoint.default_path(trainer)
        if path:
            checkpoint.resume(path, trainer)
            if trainer.step < steps and place.rank == 0:
                check_writable(path)
            state = f"resumed at step {trainer.step}" if trainer.step else "a new run"
            report.fact("checkpoint", f"{path} ({state})")
        about = {"tercet": __version__, "device": description, "ranks": place.size}
        progress = {"step": trainer.step, "steps": steps}
        report.log(
            {"event": "start", **LOG_FORMAT, **progress, **about, "settings": asdict(settings)}
        )
        with _on_all_ranks(args, place, trainer, steps, report):
            if trainer.step < steps:
                train(trainer, steps, path, report)
            else:
                _show_finished(trainer, path, report)


def _check_ranks(args: Namespace, place: Place, settings: Settings) -> None:
    if not place.launched and (args.fsdp or (args.context_parallel or 1) > 1):
        option = "--fsdp" if args.fsdp else "--context-parallel"
        raise UserError(f"{option} needs ranks: use torchrun --nproc-per-node N -m tercet train")
    sharing = args.context_parallel or place.size
    if place.size % sharing:
        raise UserError(f"--context-parallel must divide the {place.size} ranks, got {sharing}")
    if settings.batch < (replicas := place.size // sharing):
        raise UserError(
            f"--batch must be at least {replicas}, a window for each group of {sharing} rank(s), "
            f"got {settings.batch}"
        )


@contextmanager
def _on_all_ranks(
    args: Namespace, place: Place, trainer: Trainer, steps: int, report: Report
) -> Iterator[None]:
    """Spreads the trainer over the launcher's ranks, if there is a launcher."""
    if not place.launched:
        yield
        return
    sharing = args.context_parallel or place.size
    run = asdict(trainer.settings) | {"the text's digest": trainer.windows.digest[:12]}
    run |= {"the step to resume at": trainer.step, "--steps": steps, "--backend": args.backend}
    run |= {"--layout": args.layout, "--fsdp": args.fsdp, "--no-checkpoint": args.no_checkpoint}
    with joined(place, sharing, trainer.device, run) as world:
        trainer.distribute(world, args.layout, args.fsdp)
        windows = (
            f"each window in {sharing} {args.layout} shards" if sharing > 1 else "whole windows"
        )
        report.fact(
            "ranks",
            f"{world.size} over {world.transport}: {world.replicas} group(s), {windows}, "
            f"weights under {'FSDP2' if args.fsdp else 'DDP'}",
        )
        yield


def _show_finished(trainer: Trainer, path: Path | None, report: Report) -> None:
    report.evaluation(trainer.step, trainer.evaluate(), None)
    report.say("")
    report.say(
        f"This run has already finished {trainer.step} steps. To train on, pass "
        f"--steps {2 * trainer.step}; to start again, delete {path}."
    )


def _check_sm90(device: torch.device, size: str) -> None:
    if torch.cuda.get_device_capability(device) != (9, 0):
        name = torch.cuda.get_device_name(device)
        raise UserError(f"--backend sm90 needs a Hopper card, got {name}")
    if size != "large":
        raise UserError(f"--backend sm90 needs the head widths of --size large, got {size}")


def _windows(args: Namespace, settings: Settings, device: torch.device, report: Report) -> Windows:
    ignore = [args.log] if args.log else []
    corpus = read_text(args.text, args.encoding, ignore) if args.text else python_text()
    for note in corpus.notes:
        report.say(note, "yellow")
    windows = Windows(corpus.text, settings, device)
    held_out = len(windows.held_out) * settings.context
    report.fact("text", f"{corpus.source}: {len(corpus.text):,} bytes, {held_out:,} held out")
    return windows


def _describe(trainer: Trainer, report: Report) -> None:
    s, parameters = trainer.settings, sum(p.numel() for p in trainer.model.parameters())
    layers = f"{s.layers} layers on {s.streams} mHC streams"
    report.fact("model", f"{parameters / 1e6:.2f}M parameters, {layers}, batch {s.batch}")
    report.fact(
        "attention",
        f"KDA with {s.kda_heads} heads at {s.kda_head_dim}; DSA with {s.heads} heads at "
        f"{s.kv_rank + s.rope_dim}/{s.kv_rank}, top {s.topk} of {s.context} keys",
    )
