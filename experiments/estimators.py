"""Ten advantage estimators, on ten seeds.

Each trains `tiny` on the refund task for 12 steps of 64 episodes, which ends before most reach the
ceiling. All have one learning rate, and the default bound on each update. The runs of a seed share
one warm start. Success is that of two sampled episodes on each of 64 validation tasks.
`python experiments/estimators.py` writes this page, and this command alone remakes its table:

```sh
mtrl sweep tiny learning_rate=3e-4 max_steps=12 val_every=4 max_turns=4 max_eval_tasks=64 \\
  eval_group_size=2 save_every=10 mlflow_experiment=null --seeds 10 --out estimators \\
  --vary "advantage_method=group_based, rloo, opo, grpo_passk, gpg, reinforce_pp,
          reinforce_pp_baseline, monte_carlo, group_based_per_turn, best_of_group"
```
"""

from study import SHORT, Study

ESTIMATORS = (
    *("group_based", "rloo", "opo", "grpo_passk", "gpg", "reinforce_pp"),
    *("reinforce_pp_baseline", "monte_carlo", "group_based_per_turn", "best_of_group"),
)

if __name__ == "__main__":
    study = Study(__file__, __doc__, seeds=range(10))
    keys = SHORT | {"max_steps": 12, "max_eval_tasks": 64}
    study.sweep("tiny", {"advantage_method": ESTIMATORS[: 2 if study.quick else None]}, **keys)
    study.publish()
