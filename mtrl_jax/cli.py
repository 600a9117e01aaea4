"""The `mtrl` command: a thin layer over the functions of `mtrl_jax`."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import click

import mtrl_jax
from mtrl_jax.errors import RunError, Terminated, UserError, describe
from mtrl_jax.io.signals import terminable
from mtrl_jax.redaction import hide_credentials, hide_secrets, printable

_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
_model = click.option("--model", help="A model's folder or Hugging Face name.")
_run = click.option("--run", metavar="DIR", help="A run's folder.")
_endpoint = click.option(
    "--endpoint",
    metavar="URL",
    help="An OpenAI-compatible URL ending in /v1. --model names the model there.",
)
_key = click.option(
    "--api-key-variable",
    metavar="NAME",
    help="The environment variable with the endpoint's key.  [default: OPENAI_API_KEY, for OpenAI]",
)
_checkpoint = click.option("--checkpoint", help="best, last, or a step's number.  [default: best]")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mtrl_jax")
def mtrl() -> None:
    """Multi-turn reinforcement learning for tool-using language-model agents.

    ENV is a built-in task (refund, moderation, restock, sql), an SOP folder, file.py:name or
    module:name. KEY=VALUE sets a recipe key.
    """


@mtrl.command()
@click.argument("recipe")
@_overrides
@click.option("--out", metavar="DIR", help="The run's folder.  [default: a new one under runs/]")
@click.option("--resume", is_flag=True, help="Go on from the last checkpoint in --out.")
@click.option(
    "--coordinator",
    metavar="HOST:PORT",
    help="Train on several hosts: process 0's address, or auto.",
)
@click.option("--processes", type=int, help="With --coordinator: how many there are.")
@click.option("--process-id", type=int, help="With --coordinator: which one this is.")
@_json
def train(
    recipe: str,
    overrides: tuple[str, ...],
    as_json: bool,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    **options: Any,
) -> None:
    """Train by RL. RECIPE is a YAML file, or a built-in one such as demo or tiny."""
    keys = _keys(overrides)

    def job() -> dict[str, Any]:
        return vars(mtrl_jax.train(recipe, **options, **keys))

    if coordinator:
        _train_with_others(job, as_json, coordinator, processes, process_id)
    elif (processes, process_id) != (None, None):
        raise UserError("--processes and --process-id need --coordinator.")
    else:
        sys.exit(int(_finish("train", as_json, job)["is_stuck"]))


@mtrl.command()
@click.argument("recipe")
@_overrides
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="A key's values. Repeat for a grid.")
@click.option("--seeds", type=click.IntRange(1), default=1, show_default=True, help="How many.")
@click.option("--out", metavar="DIR", required=True, help="A new folder, or that of this sweep.")
@_json
def sweep(
    recipe: str, overrides: tuple[str, ...], vary: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Train every combination on several seeds, and compare them. Exits with 1 if a run fails."""
    from mtrl_jax.recipe import parse_varied

    keys, options["vary"] = _keys(overrides), parse_varied(vary)
    result = _finish("sweep", as_json, lambda: mtrl_jax.sweep(recipe, **options, **keys))
    sys.exit(int(any(row["failures"] for row in result["rows"])))


@mtrl.command("eval")
@click.argument("env")
@_overrides
@_model
@_run
@_endpoint
@_key
@_checkpoint
@click.option(
    "--split", type=click.Choice(["test", "val", "train", "all"]), default="test", show_default=True
)
@click.option("--out", metavar="DIR", help="For results and episodes.  [default: a new folder]")
@_json
def evaluate(env: str, overrides: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score a policy on ENV, or on each SOP folder within it."""
    keys = _keys((f"env={env}", *overrides))
    _finish("evaluation", as_json, lambda: mtrl_jax.evaluate(**options, **keys))


@mtrl.command()
@click.argument("env")
@_overrides
@_model
@_run
@_endpoint
@_key
@_json
def check(env: str, overrides: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Audit ENV's data, tools and reward. Exits with 1 if it finds an error."""
    keys = _keys((f"env={env}", *overrides))
    result = _finish("check", as_json, lambda: mtrl_jax.check(**options, **keys))
    sys.exit(int(any(finding["level"] == "error" for finding in result["findings"])))


@mtrl.command()
@click.argument("runs", nargs=-1, required=True, metavar="DIR...")
@click.option("--out", metavar="FILE", help="The page.  [default: in the first DIR]")
@_json
def report(runs: tuple[str, ...], out: str | None, as_json: bool) -> None:
    """Diagnose runs, and write one HTML page."""
    _finish("report", as_json, lambda: mtrl_jax.report(*runs, out=out))


@mtrl.command()
@click.argument("folder", metavar="DIR")
@click.option("--step", type=int, help="[default: the last; with --task, all]")
@click.option("--split", help="train, val, val_sampled or val_greedy.  [default: train]")
@click.option("--failed", is_flag=True, help="Only those that did not succeed.")
@click.option("--task", metavar="ID", help="Only those of this task.")
@_json
def episodes(as_json: bool, **options: Any) -> None:
    """Read the transcripts of a run or an evaluation."""
    _finish("episodes", as_json, lambda: mtrl_jax.episodes(**options))


@mtrl.command()
@click.argument("run", metavar="DIR")
@click.option("--out", metavar="DIR", required=True, help="A new folder.")
@click.option("--merge", is_flag=True, help="Write a whole model rather than a PEFT adapter.")
@_checkpoint
@_json
def export(as_json: bool, **options: Any) -> None:
    """Write a run's policy for transformers, with its tokenizer and chat template."""
    _finish("export", as_json, lambda: {"out": mtrl_jax.export(**options)})


@mtrl.command()
@_overrides
@_model
@_run
@_checkpoint
@click.option("--host", default="127.0.0.1", show_default=True, help="Others need MTRL_API_KEY.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--adapters-from", metavar="DIR", help="Let clients load the adapters beneath it.")
def serve(overrides: tuple[str, ...], **options: Any) -> None:
    """Serve a model or a run through OpenAI's chat-completions API."""
    keys = _keys(overrides)
    mtrl_jax.serve(**options, **keys)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        mtrl.main(standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (UserError, RunError) as error:
        click.echo(printable(f"Error: {hide_secrets(str(error))}"), err=True)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except click.Abort as abort:
        sys.exit(143 if isinstance(abort.__cause__, Terminated) else 130)


def _train_with_others(job: Callable[[], dict[str, Any]], as_json: bool, *place: Any) -> None:
    from mtrl_jax.model import hosts, runtime

    runtime.prepare()
    hosts.join(*place)
    try:
        _finish("train", as_json, job) if hosts.is_leader() else job()
    except BaseException as error:
        click.echo(printable(f"Error: {describe(error)}"), err=True)
        # An ordinary exit would wait for the other processes, which are waiting for this one.
        os._exit(2 if isinstance(error, UserError) else 1)


def _keys(overrides: tuple[str, ...]) -> dict[str, Any]:
    """Checked before a job is imported, so that a typing mistake is answered at once."""
    from mtrl_jax.recipe import Recipe, parse_overrides

    keys = parse_overrides(overrides)
    Recipe().updated(**keys)
    return keys


def _finish(job: str, as_json: bool, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    from mtrl_jax.envs.values import to_json
    from mtrl_jax.jobs import summaries

    # What users' tools print must not spoil the JSON.
    with terminable(), redirect_stdout(sys.stderr):
        result = to_json(work())
    if as_json:
        click.echo(hide_credentials(json.dumps(result)))
    else:
        getattr(summaries, f"show_{job}")(result)
    return result
