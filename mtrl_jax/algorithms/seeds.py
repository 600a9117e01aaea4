"""Seeds that depend on what they are for, never on the order of events."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big") >> 1
