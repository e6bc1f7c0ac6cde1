"""``python -m tercet`` is the ``tercet`` command."""

import sys

from tercet.cli import main

sys.exit(main())
