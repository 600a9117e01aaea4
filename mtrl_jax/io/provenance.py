"""Which code made a result."""

import json
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

_PACKAGES = ("mtrl_jax", "jax", "flax", "optax", "transformers")
_CHECKOUT = Path(__file__).parents[2]


@cache
def provenance() -> dict[str, str | None]:
    """The `commit` of mtrl_jax, and the versions of the packages that its numbers depend on."""
    found: dict[str, str | None] = dict.fromkeys(("commit", *_PACKAGES))
    # A copy of the source can be run without being installed.
    with suppress(metadata.PackageNotFoundError):
        found["commit"] = _commit()
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _commit() -> str | None:
    """It ends in `-dirty` for a checkout with edits. A package from a wheel has none."""
    if (_CHECKOUT / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                command, cwd=_CHECKOUT, text=True, stderr=subprocess.DEVNULL, timeout=10
            ).strip()
    # pip notes there what it installed from a repository.
    source = metadata.distribution("mtrl_jax").read_text("direct_url.json") or "{}"
    return json.loads(source).get("vcs_info", {}).get("commit_id")
