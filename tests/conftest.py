import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("OPENAI_API_KEY", None)
os.environ.pop("MTRL_API_KEY", None)
os.environ |= {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ.setdefault("JAX_PLATFORMS", "cpu")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that all of pytest's workers see."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_run(shared):
    """The `tiny` recipe, run once. Other runs borrow its warm start."""
    import mtrl_jax

    out = shared / "runs" / "tiny"
    with FileLock(shared / "tiny.lock"):
        if not (out / "report.html").exists():
            mtrl_jax.train("tiny", out, resume=out.exists(), progress=False, traces_per_step=1)
    return out


@pytest.fixture
def quick(tiny_run):
    """Recipe keys for a few fast steps from the shared warm start."""
    return {
        "warm_start_from": str(tiny_run),
        "global_batch_size": 8,
        "max_steps": 2,
        "max_eval_tasks": 8,
        "mlflow_experiment": None,
    }


@pytest.fixture
def sop_bench():
    if not (folder := os.environ.get("SOP_BENCH_DIR")):
        pytest.skip("SOP_BENCH_DIR is not set")
    return Path(folder)
