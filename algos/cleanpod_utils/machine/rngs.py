"""Seeds Python's and NumPy's global generators for envs that draw from them, and gives them back."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np

GLOBAL_RNG_LOCK = threading.RLock()  # held while envs in Python are set up, and all through an evaluation


@contextlib.contextmanager
def seeded_global_rngs(seed: int) -> Iterator[None]:
    """Seeds them within the block. Off the main thread it does nothing, as the caller may be drawing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def isolated_global_rngs(seed: int) -> Iterator[None]:
    """Makes the block's draws repeatable, and keeps them from changing those of the envs that train."""
    with GLOBAL_RNG_LOCK, seeded_global_rngs(seed):
        yield
