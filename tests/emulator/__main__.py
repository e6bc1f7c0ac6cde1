"""``python -m emulator script.py ...`` runs a script under the emulator."""

import runpy
import sys

import emulator

if len(sys.argv) < 2:
    sys.exit(__doc__)
emulator.enable()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
