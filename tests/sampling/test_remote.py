import asyncio
import itertools
import json
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import background, free_port, http_server, is_listening, wait_until
from random_models import flat
from safetensors.numpy import load_file, save_file

from mtrl_jax import RunError, UserError, export, load_policy, open_collector, train
from mtrl_jax.model.adapters import read_adapter
from mtrl_jax.records import Sampling
from mtrl_jax.sampling import inference_server, remote
from mtrl_jax.serving.adapter_shelf import AdapterShelf


class FakeServer:
    """Answers as vLLM does, with the ids 5, 6 and 7."""

    def __init__(self, logprobs=lambda body: [-1.0] * 3, changes=()):
        """Each of `changes` alters one completion, in order."""
        self.logprobs, self.adapters, self.asked, self.is_down = logprobs, {}, [], False
        self.changes = iter(changes)

    def __call__(self, body, headers):
        if self.is_down:
            return 503, {}
        if "lora_path" in body:
            assert Path(body["lora_path"]).is_dir()
            if body["lora_name"] in self.adapters:
                return vllm_error(400, "InvalidUserInput")
            self.adapters[body["lora_name"]] = Path(body["lora_path"])
        elif "lora_name" in body:
            self.adapters.pop(body["lora_name"], None)
        elif body["model"] not in self.adapters:
            return vllm_error(404, "NotFoundError")
        else:
            self.asked.append(body)
            choice = {"token_ids": [5, 6, 7], "logprobs": {"token_logprobs": self.logprobs(body)}}
            choice |= {"finish_reason": "stop"} | next(self.changes, {})
            return {"choices": [choice], "usage": {"prompt_tokens_details": None}}
        return "Success"

    def models(self):
        return {"data": [{"id": name} for name in ("base", *self.adapters)]}


def vllm_error(status, kind):
    """Its message says nothing, since no client should need it."""
    return status, {"error": {"message": "No.", "type": kind, "param": None, "code": status}}


def write(weights, folder):
    folder.mkdir()
    return True


@contextmanager
def sampler_on(*servers):
    with ExitStack() as stack:
        listening = [http_server(s, on_get=getattr(s, "models", None)) for s in servers]
        urls = [f"{stack.enter_context(server)}/v1" for server in listening]
        sampler = remote.RemoteSampler(urls, 8, {7}, Path.cwd(), write, lambda *_: None)
        stack.enter_context(closing(sampler)).publish(object(), 0)
        yield sampler


def models(window):
    return {"data": [{"id": "base", "max_model_len": window}]}


def generate(sampler, episode=0, watch=None):
    return asyncio.run(sampler.generate([1, 2], Sampling(9), 2**64 - 1, watch, episode))


@pytest.fixture(scope="module")
def base(tiny_run, tmp_path_factory):
    return export(tiny_run, tmp_path_factory.mktemp("remote") / "base", checkpoint=0)


@pytest.fixture(scope="module")
def policy(base):
    keys = {"lora_rank": 4, "compute_dtype": "float32", "micro_batch_tokens": 128}
    return load_policy(base, env="refund", **keys)


def test_each_version_gets_a_new_name_and_old_ones_are_unloaded():
    with sampler_on(server := FakeServer()) as sampler:
        versions = []
        for version in (1, 2, 2):
            sampler.publish(object(), version)
            versions.append(generate(sampler).version)
            assert len(server.adapters) == len(list(Path().iterdir())) == 1
        assert versions == [1, 2, 2]
    assert len({body["model"] for body in server.asked}) == 3
    assert not server.adapters and not list(Path().iterdir())
    assert server.asked[0]["stop_token_ids"] == [7] and server.asked[0]["seed"] < 2**63


def test_a_reply_ends_at_its_stop_text():
    with sampler_on(FakeServer()) as sampler:
        sample = generate(sampler, watch=lambda ids: ids[-1] == 6)
    assert (sample.ids, sample.logprobs) == ([5, 6], [-1, -1])


def test_episodes_are_spread_and_survive_a_restart(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_S", 0.0)
    with sampler_on(first := FakeServer(), second := FakeServer()) as sampler:
        for episode in range(4):
            generate(sampler, episode)
        assert len(first.asked) == len(second.asked) == 2
        second.adapters.clear()
        generate(sampler, 1)
        assert len(second.asked) == 3
        monkeypatch.setattr(remote, "RETRY_S", 0.05)
        second.is_down = True
        generate(sampler, 1)
        assert len(first.asked) == 3
        first.is_down = True
        monkeypatch.setattr(remote, "OUTAGE_S", 0.2)
        with pytest.raises(RunError, match="No server answered"):
            generate(sampler)


@pytest.mark.parametrize(
    "change",
    [
        {"finish_reason": "abort", "token_ids": [5], "logprobs": {"token_logprobs": [-2.0]}},
        {"finish_reason": "abort", "token_ids": [], "logprobs": None},
        {"finish_reason": "error"},
    ],
)
def test_a_reply_that_the_server_cut_off_is_asked_for_again(change):
    with sampler_on(first := FakeServer(changes=[change]), second := FakeServer()) as sampler:
        assert generate(sampler).ids == [5, 6, 7]
    assert first.asked == second.asked and len(second.asked) == 1


def test_a_turn_with_an_id_beyond_the_tokenizer_is_drawn_again():
    spare = {"token_ids": [5, 8, 7]}
    with sampler_on(server := FakeServer(changes=[spare, spare])) as sampler:
        assert generate(sampler).ids == [5, 6, 7]
        assert len({body["seed"] for body in server.asked}) == len(server.asked) == 3
        server.changes = itertools.repeat(spare)
        with pytest.raises(UserError, match="beyond the tokenizer"):
            generate(sampler)


def test_an_adapter_that_the_server_has_already_counts_as_loaded():
    with sampler_on(server := FakeServer()) as sampler:
        (folder,) = Path.cwd().iterdir()
        server.adapters[folder.name] = folder  # as when the reply to loading it was lost
        assert generate(sampler).ids == [5, 6, 7]


def test_a_server_that_dies_while_it_loads_a_later_adapter_is_an_outage():
    server, is_dying = FakeServer(), False

    def first(body, headers):
        return vllm_error(500, "InternalServerError") if is_dying else server(body, headers)

    with sampler_on(first, second := FakeServer()) as sampler:
        generate(sampler)
        is_dying = True
        sampler.publish(object(), 1)
        assert generate(sampler).version == 1 and len(second.asked) == 1


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((404, {"detail": "Not Found"}), "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        (vllm_error(404, "Not Found"), "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        (vllm_error(404, "NotFoundError"), "sampler_adapter_dir"),
        (vllm_error(500, "InternalServerError"), "--max-lora-rank"),
        (vllm_error(400, "InvalidUserInput"), "answered 400: No."),
        ((401, {}), "MTRL_SAMPLER_KEY"),
        ({"choices": [{"text": "hello"}]}, "no token ids"),
    ],
)
def test_a_server_that_cannot_serve_is_named_with_the_fix(answer, message):
    with sampler_on(lambda *_: answer) as sampler, pytest.raises(UserError, match=message):
        generate(sampler)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, None),
        ("temperature", "--logprobs-mode processed_logprobs"),
        ("shift", "--dtype float32"),
        ("all modules", "does not apply them"),
        ("down_proj", "does not apply them"),
    ],
)
def test_a_server_must_agree_with_the_learner(policy, fault, message):
    def logprobs(body):
        adapter = read_adapter(server.adapters[body["model"]], policy.model, policy.weights["lora"])
        for path, matrix in flatten_dict(adapter).items():
            if fault in ("all modules", path[-2]):
                matrix[:] = 0
        temperature = 1 if fault == "temperature" else body["temperature"]
        served = replace(policy.with_weights({"lora": adapter}), temperature=temperature)
        scores = served.logprobs([[*body["prompt"], 5, 6, 7]])[0][-3:]
        return (scores - (0.5 if fault == "shift" else 0)).tolist()

    with (
        http_server(
            server := FakeServer(logprobs), on_get=lambda: models(policy.model.window)
        ) as url,
        ExitStack() as stack,
    ):
        if message:
            stack.enter_context(pytest.raises(UserError, match=message))
        with open_collector(replace(policy, temperature=0.9), sampler_url=f"{url}/v1") as collector:
            assert collector.settings.concurrency() == 96
            # The test adapter is gone, and episodes are sampled from the policy itself.
            sample = generate(collector.runner.responder.sampler)
            expected = replace(policy, temperature=1).logprobs([[1, 2, 5, 6, 7]])[0][-3:]
            assert sample.logprobs == pytest.approx(expected, abs=1e-4)
            assert len(server.adapters) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_rank": 0}, "lora_rank"),
        ({"sampling_top_p": 0.9}, "top_p"),
        ({"sampler_url": "a:1"}, "http"),
    ],
)
def test_what_no_server_could_do_is_refused_before_training(keys, message):
    with pytest.raises(UserError, match=message):
        train("tiny", "run", **{"sampler_url": "http://127.0.0.1:1/v1", "lora_rank": 4} | keys)


def test_an_adapter_of_a_lower_rank_and_another_scale_is_read_as_the_same_policy(policy, base):
    rng = np.random.default_rng(0)
    drawn = jax.tree.map(lambda own: rng.normal(0, 0.02, own.shape).astype("f"), policy.trainable)
    folder = (trained := policy.with_weights(drawn)).save("adapter")
    assert (flat(read_adapter(folder, policy.model, drawn["lora"])) == flat(drawn)).all()
    wider = load_policy(
        base, lora_rank=8, lora_alpha=8, compute_dtype="float32", micro_batch_tokens=128
    )
    loaded = wider.with_weights({"lora": read_adapter(folder, wider.model, wider.weights["lora"])})
    ids = [list(range(20))]
    assert loaded.logprobs(ids)[0] == pytest.approx(trained.logprobs(ids)[0], abs=1e-3)
    assert loaded.logprobs(ids)[0] != pytest.approx(policy.logprobs(ids)[0], abs=0.1)
    settings = json.loads((folder / "adapter_config.json").read_text())
    for change, message in (
        ({"r": 64}, "lora_rank=64"),
        ({"r": 2}, "another"),
        ({"use_dora": 1}, "dora"),
    ):
        (folder / "adapter_config.json").write_text(json.dumps(settings | change))
        with pytest.raises(UserError, match=message):
            read_adapter(folder, policy.model, drawn["lora"])


def test_a_damaged_adapter_is_refused(policy):
    file = policy.save("adapter") / "adapter_model.safetensors"
    sound = load_file(file)
    for tensors, message in [
        ({}, "an A and a B"),
        ({name: own for name, own in sound.items() if "lora_A" in name}, "an A and a B"),
        ({name: own * np.nan for name, own in sound.items()}, "not finite"),
        ({name: own.astype(jax.numpy.float8_e4m3fn) for name, own in sound.items()}, "Cannot read"),
        (sound | {"lm_head.weight": np.zeros(1)}, "cannot take"),
    ]:
        save_file(tensors, file)
        with pytest.raises(UserError, match=message):
            read_adapter(file.parent, policy.model, policy.weights["lora"])


def test_a_server_with_a_shorter_window_is_refused(policy):
    with (
        http_server(FakeServer(), on_get=lambda: models(256)) as url,
        pytest.raises(UserError, match="holds 256 tokens"),
        open_collector(policy, sampler_url=f"{url}/v1"),
    ):
        pass


def test_a_frozen_server_loses_its_open_requests_and_a_slow_one_does_not(monkeypatch):
    monkeypatch.setattr(inference_server, "SILENCE_S", 0.5)
    thawed, slow = threading.Event(), FakeServer(lambda _: [-1.0 - thawed.wait(1)] * 3)
    with (
        http_server(lambda *_: thawed.wait(), on_get=thawed.wait) as frozen,
        http_server(slow, on_get=lambda: models(99)) as alive,
        closing(remote.RemoteSampler([frozen, alive], 8, (), Path.cwd(), write, print)) as sampler,
    ):
        sampler.publish(object(), 0)
        try:
            assert generate(sampler).logprobs == [-1] * 3
        finally:
            thawed.set()


def test_adapters_take_turns_and_come_only_from_their_folder(tmp_path):
    class Publisher:
        weights = "own"

        def publish(self, weights, version):
            self.weights = weights

    async def scenario():
        shelf = AdapterShelf(sampler := Publisher(), "own", tmp_path, lambda path: path.name)
        for name in "ab":
            (tmp_path / name).mkdir()
            await shelf.load(name, str(tmp_path / name))
        with pytest.raises(UserError, match="outside"):
            await shelf.load("c", str(tmp_path / ".." / "c"))

        async def ask(name):
            async with shelf.running(name):
                await asyncio.sleep(0.01)
                return sampler.weights

        return await asyncio.gather(*map(ask, ["a", "a", "b", None, "a"]))

    assert asyncio.run(scenario()) == ["a", "a", "b", "own", "a"]


@pytest.mark.slow
def test_a_run_trains_through_mtrl_serve_and_outlives_its_restart(base, tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}/v1"
    command = (
        "-m",
        "mtrl_jax",
        "serve",
        "--model",
        base,
        "--port",
        port,
        "--adapters-from",
        tmp_path,
    )
    keys = {"model_name_or_path": base, "env": "refund", "lora_rank": 8, "temperature": 0.9}
    keys |= {"global_batch_size": 8, "group_size": 4, "max_steps": 4, "max_eval_tasks": 8}
    keys |= {"sampling_max_tokens": 48, "max_turns": 8, "max_steps_off_policy": 0}
    keys |= {"sampler_url": url, "sampler_adapter_dir": str(tmp_path / "adapters")}
    keys |= {"compute_dtype": "float32", "mlflow_experiment": None, "answer_format": "tags"}
    with ExitStack() as servers:
        first = servers.enter_context(background(*command))
        wait_until(lambda: is_listening(port), first)

        def restart(row):
            if row["step"] == 2:
                first.kill()
                first.wait()
                servers.enter_context(background(*command))

        rows = train(keys, "run", on_step=restart, progress=False).metrics[1:]
        assert [model["id"] for model in httpx.get(f"{url}/models").json()["data"]] == [str(base)]
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert all(row["training/logprob_gap"] < 1e-3 for row in rows)
    learned = [row["training/grad_norm"] > 0 for row in rows]
    assert learned == [row["analysis/batch_valid_ratio"] > 0 for row in rows]
    assert any(learned[:2]) and any(learned[2:])
    assert not list((tmp_path / "adapters").iterdir())
