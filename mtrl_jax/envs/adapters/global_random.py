"""A private state for the global generators of `random` and `numpy.random`."""

import pickle
import random
import threading

import numpy as np

_TURN = threading.RLock()


class PrivateRandomState:
    """Inside `with`, the generators go on from where this object left them. One runs at a time."""

    def __init__(self, seed: int) -> None:
        states = random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state()
        self._first = self._aside = pickle.dumps(states)  # as bytes, which can be compared

    @property
    def was_used(self) -> bool:
        return self._aside != self._first

    def __enter__(self) -> None:
        _TURN.acquire()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        _TURN.release()

    def _swap(self) -> None:
        of_random, of_numpy = pickle.loads(self._aside)
        self._aside = pickle.dumps((random.getstate(), np.random.get_state()))
        random.setstate(of_random)
        np.random.set_state(of_numpy)
