"""hyper-parallel's entry points, for NVIDIA cards and CPUs."""

from tercet.compat.hyper_parallel.kda import *
from tercet.compat.hyper_parallel.mhc import *
from tercet.compat.hyper_parallel.attention import *
from tercet.compat.hyper_parallel.indexer import *
from tercet.compat.hyper_parallel.dense import *
