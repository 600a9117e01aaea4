"""GRPO against RLOO with a pretrained model.

`python experiments/grpo_rloo.py` trains `smollm2`, SmolLM2-135M-Instruct on the refund task, at the
recipe's learning rate. That rate was chosen with GRPO; Adam cancels the constant part of the
difference in scale between the two. The runs of a seed share one warm start, and are validated
before and after their eight steps.
"""

from study import Study, alarm_counts, panels, plot, success_columns

if __name__ == "__main__":
    study = Study(__file__, __doc__)
    results = {"group_based": [], "rloo": []}
    for seed in study.seeds:
        for name, own in results.items():
            own.append(study.run(name, "smollm2", "refund", seed, advantage_method=name))
    figure, ((axes,),) = panels(1, 1)
    plot(axes, "SmolLM2-135M on refunds", results)
    rows = [
        {"Estimator": f"`{name}`"}
        | success_columns(own, results["group_based"])
        | {"Alarms": alarm_counts(own)}
        for name, own in results.items()
    ]
    study.publish(rows, figure=figure)
