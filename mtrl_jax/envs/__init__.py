"""Environments and the chat format. Nothing here knows of JAX."""
