"""Keys torch's random numbers by what they are for, so that no layout or recomputation changes them."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_TURN = threading.RLock()  # torch's generators belong to the process, which may have several engines.


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Afterwards the user's own stream of numbers goes on where it was."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    with _TURN, contextlib.ExitStack() as restore:
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield
