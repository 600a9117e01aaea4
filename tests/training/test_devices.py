import re
from contextlib import ExitStack
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, arguments, background, cpu_devices, free_port, wait_until
from on_devices import exercise, few_shapes
from random_models import (
    FAMILIES,
    as_batch,
    flat,
    gradient_inputs,
    random_episodes,
    random_policy,
    reference_config,
)

from mtrl_jax import train
from mtrl_jax.algorithms.objective import Objective
from mtrl_jax.model import hosts, runtime
from mtrl_jax.model.placement import Placement
from mtrl_jax.records import Sampling
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.sampling.decoder import Decoder
from mtrl_jax.sampling.request import Request


@pytest.mark.parametrize(
    ("processes", "devices"), [(1, 4), pytest.param(2, 2, marks=pytest.mark.slow)]
)
def test_several_devices_and_hosts_agree_with_one(tmp_path, monkeypatch, processes, devices):
    coordinator, env = f"127.0.0.1:{free_port()}", cpu_devices(devices)
    with ExitStack() as stack:
        places = [[coordinator, n] for n in range(processes)] if processes > 1 else [[]]
        started = [
            stack.enter_context(background(ROOT / "tests/on_devices.py", tmp_path, *place, env=env))
            for place in places
        ]
        few_shapes(monkeypatch.setattr)
        learner, gradient, logprobs = exercise(Placement.local())
        codes = [process.wait() for process in started]
        assert not any(codes), "\n".join(process.log.read_text() for process in started)
    for step in (0, 1):  # copied, then sharded
        theirs = np.load(tmp_path / f"{step}.npz")
        assert np.abs(theirs["gradient"] - gradient).max() < 1e-5
        assert np.abs(theirs["logprobs"] - logprobs).max() < 1e-4
        restored = Checkpoints(tmp_path).restore(step, **learner.state)
        assert np.array_equal(flat(restored["weights"]), theirs["weights"])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES[:2])]
)
def test_the_steps_lower_for_accelerators(platform, family, monkeypatch):
    monkeypatch.setattr(Placement, "on_cpu", False)
    config = replace(reference_config(family), dtype="bfloat16", remat=True)
    policy, batch = random_policy(config, 2048), as_batch(random_episodes(0))
    monkeypatch.setattr(runtime, "on_cpu", lambda: False)
    inputs = gradient_inputs(policy, batch)

    lowered, jit = [], Placement.jit

    def exporting(*arguments, **keywords):
        def run(*inputs):
            exported = jax.export.export(step, platforms=[platform])(*inputs)
            lowered.append(exported.mlir_module())
            return jax.tree.map(jnp.zeros_like, step.eval_shape(*inputs))

        step = jit(*arguments, **keywords)
        return run

    monkeypatch.setattr(Placement, "jit", exporting)
    policy.model.placement.map_lanes.cache_clear()
    policy.passes.gradient_step(Objective(), False)(*inputs)
    policy.model.placement.map_lanes.cache_clear()
    assert re.search(r"dot_general.*xbf16>, tensor<\w+xbf16>\) -> tensor<\w+xf32>", lowered[-1])
    decoder = Decoder(config, 4096, Placement.local())
    decoder.load(policy.weights, 0)
    lowered.clear()
    decoder.step([Request([1, 2, 3], Sampling(1), 0)])
    assert ["xbf16>" in module for module in lowered] == [True, True]


@pytest.mark.slow
def test_when_a_process_dies_the_other_stops_and_the_run_resumes(quick):
    keys = quick | {"max_steps": 500, "max_steps_off_policy": 1}
    command = [
        "-m",
        "mtrl_jax",
        "train",
        "tiny",
        "--out",
        "run",
        *arguments(keys),
        "--processes",
        2,
    ]
    command += ["--coordinator", f"127.0.0.1:{free_port()}", "--process-id"]
    with background(*command, 0) as leader, background(*command, 1) as follower:
        wait_until(lambda: len(RunFolder("run").metrics()) > 3, leader)
        follower.kill()
        assert leader.wait(120) != 0
    assert "step" not in follower.log.read_text()
    last = len(RunFolder("run").metrics())
    rows = train("tiny", "run", resume=True, max_steps=last, progress=False).metrics
    assert [row["step"] for row in rows] == list(range(last + 1))
    assert {row["training/num_trajectories"] for row in rows[1:]} == {32}


@pytest.mark.parametrize(("tasks", "visible"), [("2", "all"), ("16", "3")])
def test_a_slurm_task_that_has_its_host_to_itself_takes_all_its_gpus(tasks, visible, monkeypatch):
    settings = {"jax_cuda_visible_devices": "3"}  # as JAX leaves it
    monkeypatch.setenv("SLURM_NTASKS", tasks)
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: None)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    hosts.join("auto", None, None)
    assert settings["jax_cuda_visible_devices"] == visible
