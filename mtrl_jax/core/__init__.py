"""The maths of training: advantages, losses and prefix-tree packing."""
