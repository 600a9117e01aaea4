"""The policy, the learner, and the loop that improves one with the other."""
