import numpy as np
import pytest

from mtrl_jax.diagnostics import sweep_page
from mtrl_jax.diagnostics.comparison import compare_settings


def runs(ends, steps=(0, 5, 10)):
    common = {"steps": list(steps), "tasks": 60, "constant_success": 0.4, "alarms": []}
    curves = [np.linspace(0.5, end, len(steps)).tolist() for end in ends]
    return [common | {"seed": n, "success": c, "reward": c} for n, c in enumerate(curves)]


def result_of(**by_name):
    measure, rows = compare_settings(list(by_name.values()))
    named = zip(by_name, rows, strict=True)
    rows = [row | {"settings": {"way": name}, "failures": []} for name, row in named]
    return {"measure": measure, "rows": rows}


def test_an_interval_stays_in_range_and_is_never_a_point():
    wild, alike, alone = result_of(a=runs([0.98, 0, 0.78]), b=runs([1, 1]), c=runs([1]))["rows"]
    assert (
        0 <= wild["success_interval"][0] < wild["success_rate"] < wild["success_interval"][1] <= 1
    )
    assert alone["success_interval"] == pytest.approx([0.9404, 1], abs=1e-4)
    assert alike["success_interval"] == alone["success_interval"]


def test_seeds_do_not_multiply_the_tasks():
    (row,) = result_of(a=[run | {"tasks": 8} for run in runs([1] * 10)])["rows"]
    assert row["success_interval"] == pytest.approx([0.025 ** (1 / 8), 1])


def test_a_steady_lead_is_real_and_luck_is_not():
    rng = np.random.default_rng(0)
    control = rng.uniform(0.5, 0.8, 10)
    noisy = control + np.resize([0.1, -0.1], 10) + 0.01
    result = result_of(control=runs(control), steady=runs(control + 0.03), noisy=runs(noisy))
    said = " ".join(sweep_page.conclusions(result))
    assert "Better than way=control at the end: way=steady." in said
    assert "Not told apart from way=control: way=noisy." in said
    few = result_of(control=runs(control[:5]), steady=runs(control[:5] + 0.2))
    assert not few["rows"][1]["lead"]["end"]["is_real"]
    assert "fewer than 6 seeds" in " ".join(sweep_page.conclusions(few))


def test_a_run_that_stopped_early_stays_where_it_stopped():
    stopped = runs([0.1], steps=(0, 3))[0] | {"seed": 1}
    (row,) = result_of(a=[*runs([0.9]), stopped])["rows"]
    assert row["curve"] == pytest.approx([0.5, 0.4, 0.5])


def test_names_stay_text_and_a_setting_without_a_run_has_a_row():
    result = result_of(**{"a|<b>$\\x$": runs([0.5, 0.6]), "lost": []})
    assert "| a\\|\\<b\\>" in sweep_page.markdown(result)
    assert "| lost | 0 | - | - |" in sweep_page.markdown(result)
    sweep_page.figure(result).savefig("figure.png")
