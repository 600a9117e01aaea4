"""The maths of RL: advantages, losses, batches, and their packing into rows."""
