"""Checkpoints that are not what they seem, exports in bfloat16, and bases that were replaced."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import byte_tokenizer
from random_models import flat, write_reference_model
from safetensors.numpy import load_file, save_file

from mtrl_jax import UserError, export, load_policy, train
from mtrl_jax.model import tensor_files
from mtrl_jax.recipe import Recipe, load_recipe
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training.sources import PolicySource, open_model

EMBEDDING, QUERY = "model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.weight"


def write_model(folder, name="llama3", dtype=jnp.bfloat16):
    """Llama 3's reference has tied embeddings."""
    write_reference_model(folder := Path(folder), name, vocabulary=260)
    byte_tokenizer().save_pretrained(folder)
    change_tensors(folder, lambda tensors: {k: v.astype(dtype) for k, v in tensors.items()})
    return folder


def change_tensors(folder, changes):
    tensors = load_file(path := Path(folder, "model.safetensors"))
    save_file(tensors | changes(tensors), path, {"format": "pt"})


def change_config(folder, **keys):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda t: {"lm_head.weight": -t[EMBEDDING]}, "tie_word_embeddings"),
        (lambda t: {"lm_head.bias": t[EMBEDDING][0]}, "lm_head.bias"),
        (lambda t: {QUERY: t[QUERY].astype(jnp.float8_e4m3fn)}, "quantised.*F8_E4M3"),
        (lambda t: {QUERY: t[QUERY].astype(np.int8)}, "quantised.*I8"),
        (lambda t: {QUERY + "_scale": t[QUERY][0]}, "q_proj.weight_scale"),
        (lambda t: {QUERY.replace("weight", "lora_A.weight"): t[QUERY]}, "lora_A"),
        (lambda t: {QUERY.replace("0", "9"): t[QUERY]}, "layers.9"),
    ],
)
def test_tensors_that_would_be_ignored_or_misread_are_refused(changes, cause):
    change_tensors(write_model("model"), changes)
    with pytest.raises(UserError, match=cause):
        load_policy("model")


def test_nvidias_quantisation_file_is_refused():
    (write_model("model") / "hf_quant_config.json").write_text("{}")
    with pytest.raises(UserError, match="hf_quant_config.json: a quantised"):
        load_policy("model")


def test_tensors_that_change_nothing_are_accepted():
    others = ["lm_head.weight", "mtp.fc.weight", "v_head.weight", "model.visual.merger.weight"]
    others.append("model.layers.0.self_attn.rotary_emb.inv_freq")
    change_tensors(write_model("model"), lambda t: dict.fromkeys(others, t[EMBEDDING]))
    assert "lm_head" not in load_policy("model").weights["params"]


def projections(folder, dtype=jnp.bfloat16):
    tensors = load_file(Path(folder, "model.safetensors"))
    kept = {name: tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")}
    return flat(kept).astype(dtype).astype(np.float64)


@pytest.mark.parametrize(
    ("stored", "rank"),
    [("bfloat16", 2), ("bfloat16", 0), ("float16", 2), ("float32", 2), ("widened", 2)],
)
def test_a_small_update_is_kept_by_an_export_that_is_loaded_in_bfloat16(stored, rank):
    base = write_model("base", dtype="bfloat16" if stored == "widened" else stored)
    if stored == "widened":
        change_tensors(base, lambda t: {name: t[name].astype(np.float32) for name in t})
    policy = load_policy(base, lora_rank=rank, lora_alpha=2, compute_dtype="float32")
    update = 1e-4  # a tenth of bfloat16's step at a typical weight
    if rank:
        moved = jax.tree.map(lambda x: np.full(x.shape, (update / 2) ** 0.5, "f"), policy.trainable)
    else:
        moved = jax.tree.map(lambda x: x + update, policy.trainable)
    for name in ("merged", "again"):
        policy.with_weights(moved).save(name, merge=True)
    kept = (projections("merged") - projections(base, np.float32)).mean()
    assert kept == pytest.approx(update, rel=0.1)
    assert np.array_equal(projections("merged"), projections("again"))
    dtype = json.loads(Path("merged/config.json").read_text())["dtype"]
    assert dtype == load_file("merged/model.safetensors")[QUERY].dtype.name
    assert dtype == ("float32" if stored == "float32" else "bfloat16")


def test_a_model_that_was_trained_whole_in_bfloat16_is_exported_as_it_computed():
    policy = load_policy(write_model("base"), lora_rank=0, compute_dtype="bfloat16")
    policy = policy.with_weights(jax.tree.map(lambda x: x * 1.001, policy.trainable))
    assert np.array_equal(projections(policy.save("saved")), projections("base"))


KEYS = {"model_name_or_path": "base", "lora_rank": 2}


def recorded_run(**keys):
    (run := RunFolder("run")).path.mkdir(exist_ok=True)
    open_model(Recipe(**KEYS | keys), run)
    return run


def scale_query(folder):
    change_tensors(folder, lambda tensors: {QUERY: tensors[QUERY] * 2})


def add_token(folder):
    text = (path := Path(folder, "tokenizer.json")).read_text()
    path.write_text(text.replace("<|python_tag|>", "<|other_tag|>"))


def edit_template(folder):
    path = Path(folder, "chat_template.jinja")
    path.write_text("Hello. " + path.read_text())


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (scale_query, "weights"),
        (add_token, "vocabulary"),
        (edit_template, "chat template"),
        (lambda folder: change_config(folder, rms_norm_eps=0.1), "config.json"),
    ],
)
def test_each_part_of_a_base_is_compared(change, part):
    write_model("base")
    run = recorded_run()
    change("base")
    with pytest.raises(UserError, match=f"differs in its {part}\\."):
        open_model(Recipe(**KEYS), run)


@pytest.mark.parametrize("name", ["llama3", "qwen3_5_moe_fused"])
def test_a_base_that_was_moved_or_saved_again_is_the_same(monkeypatch, name):
    base = write_model("base", name)
    recorded = recorded_run().notes()["base_model"]
    moved = base.rename("moved")
    tensors = load_file(moved / "model.safetensors")
    (moved / "model.safetensors").unlink()
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 20_000)
    tensor_files.save_tensors(moved, ((key, tensors[key].astype("f")) for key in tensors))
    change_config(moved, transformers_version="9", dtype="float32")
    again = recorded_run(model_name_or_path="moved").notes()["base_model"]
    assert again["weights"] == recorded["weights"]


def test_a_run_without_an_adapter_does_not_depend_on_the_bases_weights():
    write_model("base")
    recorded_run(lora_rank=0)
    scale_query("base")
    assert recorded_run(lora_rank=0).notes()["base_model"]["weights"] is None


def test_every_use_of_a_run_refuses_a_replaced_base():
    change_config(write_model("base"), max_position_embeddings=8192)
    keys = KEYS | {"warm_start_demonstrations": 0, "answer_format": "tags"}
    recorded_run().write_recipe(load_recipe("tiny").updated(**keys))
    Path("run/checkpoints/0").mkdir(parents=True)  # each refusal comes before it is read
    shutil.copytree("base", "copy")
    scale_query("base")
    as_student = keys | {"model_name_or_path": "copy", "teacher": "run"}
    for use in (
        lambda: load_policy("run"),
        lambda: export("run", "adapter"),
        lambda: train("tiny", "run", resume=True, **keys),
        lambda: train("tiny", "next", warm_start_from="run", **keys),
        lambda: train("tiny", "student", **as_student),
    ):
        with pytest.raises(UserError, match="another base model"):
            use()
    assert PolicySource.open(None, "run", None, {"model_name_or_path": "copy"}).step == 0

    notes = RunFolder("run").notes()
    del notes["base_model"], notes["compute_dtype"]
    Path("run/run.json").write_text(json.dumps(notes))
    assert PolicySource.open(None, "run", None, {}).step == 0 and RunFolder("run").notes() == notes
