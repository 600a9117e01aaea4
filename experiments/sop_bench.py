"""SOP-Bench from reward alone.

`python experiments/sop_bench.py DATA`, where DATA is `src/amazon_sop_bench/benchmarks/data` in a
checkout of [SOP-Bench](../../../docs/benchmarks.md#sop-bench), trains Granite 4.0 350M. Only
customer_service has demonstrations. The recipe is `demo`, with the changes in the script. Prompts
hold the full procedure, and tools are replayed through the maps in `experiments/replay`.
`--only PATTERN` or `--domain NAME` measures some of the runs, and the page lists the missing ones.

"Required steps" pays half for the lookups that the procedure prescribes, which
`experiments/sop_steps.py` lists, and half for a right answer after all of them. "Outcome alone"
pays only for the answer, with every other setting equal. Success is always the exact, independent
score. A domain's settings were fixed before its test tasks were played, and the last step is
scored once: greedily, and sampled at temperature 1. Brackets hold exact 95% intervals over tasks.
The constant is the test split's commonest answer. The predictor without tools is that of
`mtrl check`, cross-validated on all tasks. Times include other work on the same cores, and the
slowest run of referral_abuse_detection_v1 had a processor without bfloat16.

The aim is 13 points above both the untrained model and the constant answer, on two domains.
From reward alone, referral_abuse_detection_v1 meets it in both decodings, and
traffic_spoofing_detection only greedily. Traffic spoofing was added to the study after
customer_service had failed from reward alone. With demonstrations, customer_service meets the aim
in both decodings.

**referral_abuse_detection_v1 is easier than its procedure.** The `account_status` that its first
tool returns tells the answer on all 200 tasks. So success there shows that the policy learned to
look the account up and use the result, and not that it works out the procedure's scores. The
untrained model already makes both lookups, and the outcome alone teaches it as well.

**traffic_spoofing_detection is half learned, on one seed.** Untrained and greedy, Granite repeats
one lookup until its turns run out. With `best_of_group`, over a third of the first step's episodes
did the same, so the script uses `milestones` and `max_wasted_calls=0`. They teach the order of the
three paid lookups in about five steps, and the policy adds an unpaid `CalculateRiskScore` on every
test task. The answer mostly follows from the `risk_level` in the prompt, so the predictor without
tools does better than the policy. The lead over the constant is also uncertain, since its interval
begins only 5 points above it. The transcripts show two faults that remain. In the last four steps
the policy never answered "Temporary Suspension". And its first call lists websites that it made up,
which the reward does not check: on 20 of the 60 test tasks that call was invalid, and the policy
went on without it. In training, 13 of the last 14 such calls had been cut off at
`sampling_max_tokens`. A higher limit has not been tried.

Paid for the outcome alone, the policy abandons the procedure: on all 60 test tasks it makes one of
the three lookups and answers. Its success is then within chance of the constant in both decodings.
Sampled, that is still 22 points better than with required steps, in a third of the time.

**referral_abuse_detection_v2 misses the aim, on one seed.** The policy makes every lookup on all
60 test tasks, but it does not beat the constant answer. The decision takes five scores over some 20
fields, and 110 training tasks show four of the seven answers five times or fewer. In training the
policy mostly says "No Action", and the exploration bonus also draws answers that are no label at
all. Paid for the outcome alone, it makes two of the five lookups on every test task, and greedily
it only equals the constant. Demonstrations have not been tried. Two earlier runs with required
steps learned the lookups too, and were stopped without test tasks:

- With the plain reward, none of the 65 answers after all five lookups was right, and 58 said
  "Permanent Account Closure". No answer was ever paid, so from step 8 the policy repeated a lookup
  instead. The script therefore pays a tenth of the reward for any answer after the lookups.
- With that pay alone, the policy kept answering, but gave that one answer to almost every task, and
  the run stopped as stuck at step 10. No group did better than another, so none was explored. The
  script therefore sets `exploration_target=1`.

**customer_service is learned from demonstrations, on one seed.** A script makes the paid lookups on
eight training tasks and gives their answers. Imitating that, for about 11 minutes, does most of the
work. RL with required steps then raises sampled success and lowers greedy success, and on 47 tasks
the intervals overlap both times. RL on the outcome alone does better: it keeps the lookups and the
greedy success, and raises sampled success by 34 points, with intervals that do not overlap. The two
rewards' training curves are nearly the same, so the gap between them may be one seed's luck.

Both rewards also teach a fault. After a failed authentication the warm start stops, but the trained
policies try to open a session, on all 7 such test tasks. With required steps, six training groups
met that case: in the first every rollout stopped, and in the other five none did. Equal rewards
teach nothing, while most other tasks reinforced that call.

Reward alone did not teach the chain of up to seven lookups. An answer is paid only after
`checkAccountStatus` on most tasks, and Granite almost never calls that once it has a session. These
short runs, in float32 and without test tasks, are the remedies tried:

- With `best_of_group` and 4 tasks of 8 rollouts, the mean reward rose from 0.09 to 0.21 in three
  steps, and episodes grew from four turns to six, since failed calls were imitated too.
- With `milestones` at `gamma=0.25`, one update taught the second lookup, which the policy then
  repeated until its turns ran out. The second step took 23 minutes.
- With `milestones`, `max_wasted_calls=0` and 4 tasks of 32 rollouts, the share of episodes that
  open a session rose from 3% to 64% in five steps and 51 minutes. None of the 640 checked the
  account's status.

AWS reports 13% more task success from RL. That is for GPT-OSS-20B, on another domain and with
another scorer, so it is no like-for-like comparison.
"""

import re
from collections import Counter
from pathlib import Path

from study import HERE, QUIET, Study, panels, percent, plot, success, training_record

from mtrl_jax import check, load_environment

V1, V2, SERVICE = "referral_abuse_detection_v1", "referral_abuse_detection_v2", "customer_service"
TRAFFIC = "traffic_spoofing_detection"
SETTINGS = {
    "test_fraction": 0.3,
    "split_method": "rank",
    "group_size": 8,
    "max_update_kl": 0.03,
    "learning_rate": 1e-4,
    "sampling_max_tokens": 96,
    "val_every": 0,
    "max_eval_tasks": 8,
    "rollout_timeout": 7200,
}
LONG = {"advantage_method": "milestones", "max_wasted_calls": 0}
DOMAINS = {
    V1: {"max_turns": 4, "max_steps": 8},
    TRAFFIC: {"max_turns": 6, "max_steps": 12, **LONG},
    V2: {
        "max_turns": 7,
        "max_steps": 14,
        "max_sequence_length": 8192,
        "exploration_target": 1,
        **LONG,
    },
    SERVICE: {
        "max_turns": 9,
        "max_steps": 10,
        "max_sequence_length": 8192,
        "max_eval_tasks": 23,
        **LONG,
    },
}
WARM_STARTS = {
    SERVICE: {
        "warm_start_demonstrations": 8,
        "warm_start_epochs": 4,
        "warm_start_batch_size": 2,
        "warm_start_learning_rate": 5e-4,
    }
}
STEPS, OUTCOME = "required_steps", "outcome_alone"


def planned(seeds):
    """Each run's domain, reward and seed. Only the first domain's first reward has every seed."""
    for domain in DOMAINS:
        for reward in (STEPS, OUTCOME):
            for seed in seeds if (domain, reward) == (V1, STEPS) else seeds[:1]:
                yield domain, reward, seed


def scores(study, run, step):
    played = study.play_test_tasks(run, step)
    paths = Counter(
        ", ".join(result.name for result in episode.tool_results) for episode in played["greedy"]
    )
    return {way: success(own) for way, own in played.items()} | {"greedy_calls": dict(paths)}


def without_model(env, replay_file):
    splits = load_environment(env, replay_file=replay_file).split(
        test_fraction=SETTINGS["test_fraction"], method=SETTINGS["split_method"]
    )
    answers = Counter(str(task.labels) for task in splits["test"])
    return {
        "splits": {name: len(tasks) for name, tasks in splits.items()},
        "constant_success": max(answers.values()) / answers.total(),
        "no_tools_success": check(env, replay_file=replay_file, **QUIET)["no_tools_success"],
    }


def measure_run(study, label, domain, reward, seed):
    env, replay_file = Path(study.options.data) / domain, str(HERE / "replay" / f"{domain}.json")
    keys, warm_start = SETTINGS | DOMAINS[domain], WARM_STARTS.get(domain, {})
    tasks, code = {"env": env, "replay_file": replay_file}, f"{HERE / 'sop_steps.py'}:{domain}"
    tasks |= {"warm_start_policy": f"{code}_demonstration"} if warm_start else {}

    def trained(folder):
        own = {"seed": seed, "save_every": 1} | ({"reward": code} if reward == STEPS else {})
        run = study.train(folder, "demo", **keys, **warm_start, **tasks, **own)
        return training_record(run, lambda: scores(study, folder, "last"))

    def untrained(folder):
        study.train(folder, "demo", **keys | {"max_steps": 0, "max_eval_tasks": 1}, **tasks)
        return scores(study, folder, 0) | without_model(env, replay_file)

    def warmed(_):
        return scores(study, study.runs / label, 0)

    settings = {"recipe": "demo", "seed": seed} | warm_start
    result = study.result(label, settings | keys, trained)
    playing = {key: keys[key] for key in ("test_fraction", "sampling_max_tokens", "max_turns")}
    starts = {"Untrained": study.result(f"{domain}-base", playing, untrained)}
    if warm_start:
        name = f"{warm_start['warm_start_demonstrations']} demonstrations, seed {seed}"
        starts[name] = study.result(f"{domain}-warm_start-seed{seed}", settings | playing, warmed)
    return result | {"starts": starts}


def table(domain, runs):
    starts = next(iter(runs.values()))["starts"]
    base = starts["Untrained"]
    title = f"{domain}, {base['splits']['test']} test tasks"
    plain = {"Constant answer": "constant_success", "Predictor without tools": "no_tools_success"}
    return [{title: name, "Greedy, %": percent(base[key])} for name, key in plain.items()] + [
        {
            title: name,
            "Greedy, %": percent(*own["greedy"]),
            "Sampled, %": percent(*own["sampled"]),
            "Steps": len(own["steps"]) if "steps" in own else "",
            "Minutes of RL": round(own["training_s"] / 60) if "steps" in own else "",
        }
        for name, own in (starts | runs).items()
    ]


def main():
    study = Study(
        __file__,
        __doc__,
        ("data", "the folder of domains"),
        ("--domain", f"only one of {', '.join(DOMAINS)}"),
        (
            "--only",
            "a regular expression for the names of the runs to measure, if they are missing",
        ),
    )
    if study.options.domain not in (None, *DOMAINS):
        raise SystemExit(f"--domain must be one of {', '.join(DOMAINS)}.")
    by_domain, missing = {}, []
    for domain, reward, seed in planned(study.seeds):
        label = f"{domain}-{reward}-seed{seed}"
        start = "demonstrations, then " if domain in WARM_STARTS else ""
        name = f"{start}{reward.replace('_', ' ')}, seed {seed}".capitalize()
        is_asked = study.options.domain in (None, domain) and re.search(
            study.options.only or "", label
        )
        if is_asked or (study.results / f"{label}.json").exists():
            by_domain.setdefault(domain, {})[name] = measure_run(study, label, domain, reward, seed)
        else:
            missing.append({"Not yet run": f"{domain}: {name.lower()}"})
    if not by_domain:
        raise SystemExit("--only matches no run.")
    figure, (grid,) = panels(1, len(by_domain))
    for axes, (domain, runs) in zip(grid, by_domain.items(), strict=True):
        plot(axes, domain, {name: [own] for name, own in runs.items()}, y="training_success")
        axes.set(ylabel="Success on training tasks, sampled", ylim=(0, 1.02))
    tables = [table(*item) for item in by_domain.items()]
    study.publish(*tables, *filter(None, [missing]), figure=figure)


if __name__ == "__main__":
    main()
