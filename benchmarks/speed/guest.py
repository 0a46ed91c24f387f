"""Run a peer's file twice, the second time between the emulator's marks: ``guest.py FILE SAMPLE.npz``."""

import ctypes
import sys
from pathlib import Path

import numpy as np
import peers

# The system call and the argument that the deploy plugin's counter looks for.
_MARK = 173, ctypes.c_long(0x657478)

path, sample = map(Path, sys.argv[1:])
call, syscall = peers.LOADERS[path.suffix](path, 1)(list(np.load(sample).values())), ctypes.CDLL(None).syscall
call()
syscall(*_MARK)
call()
syscall(*_MARK)
