"""What the process that all trials are forked from does once: tiny exports import nearly all that any needs."""

import gc
import logging
import os
import warnings

import torch
import trials

import etx

warnings.simplefilter("ignore")
logging.disable(logging.ERROR)
torch.set_num_threads(1)

_samples = [(torch.randn(1, 2),) for _ in range(2)]
for _recipe in filter(None, map(trials.RECIPES.get, os.environ["SWEEP_COLUMNS"].split())):
    etx.export(torch.nn.Linear(2, 2).eval(), _samples[0], _recipe, calibration=_samples, verify=False)
gc.freeze()  # A fork's collector would otherwise walk, and so copy, all that was imported.
