"""torch's constructors, on the device of the test's path.

torch's default device would do the same, but for zeroshard's own tensors too, and so hide one that it puts on the host.
"""

from functools import partial

import torch

from support.paths import DEVICE

arange = partial(torch.arange, device=DEVICE)
empty = partial(torch.empty, device=DEVICE)
eye = partial(torch.eye, device=DEVICE)
linspace = partial(torch.linspace, device=DEVICE)
ones = partial(torch.ones, device=DEVICE)
randn = partial(torch.randn, device=DEVICE)
tensor = partial(torch.tensor, device=DEVICE)
zeros = partial(torch.zeros, device=DEVICE)
