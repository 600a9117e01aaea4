"""GRPO against RLOO with a pretrained model.

`python experiments/grpo_rloo.py` trains `smollm2`, SmolLM2-135M-Instruct on the refund task, at the
recipe's learning rate. That rate was chosen with GRPO; Adam cancels the constant part of the
difference in scale between the two. The runs of a seed share one warm start. Before and after their
eight steps, they play two sampled episodes on each of 128 validation tasks.
"""

from study import UNAIDED, Study

if __name__ == "__main__":
    study = Study(__file__, __doc__)
    study.sweep("smollm2", {"advantage_method": ["group_based", "rloo"]}, **UNAIDED)
    study.publish()
