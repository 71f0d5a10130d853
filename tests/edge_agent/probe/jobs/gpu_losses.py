"""Backward passes on a GPU, more often than the probe reads them. The file `nan` makes the loss NaN."""

import math
import sys
import time
from pathlib import Path

import torch

values = {False: torch.tensor(2.5).cuda(), True: torch.tensor(math.nan).cuda()}
weight = torch.ones((), device="cuda", requires_grad=True)


class Fixed(torch.autograd.Function):
    """A timed GPU runs no arithmetic, so the loss is a value that was copied to it."""

    @staticmethod
    def forward(_, weight):
        return values[Path(sys.argv[1], "nan").exists()].detach()

    @staticmethod
    def backward(_, gradient):
        return gradient


while True:
    Fixed.apply(weight).backward()
    time.sleep(0.002)
