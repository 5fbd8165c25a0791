"""Makes `python gpu_check` and `python -m gpu_check` work in a checkout that is not installed."""

import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from gpu_check.command import main

sys.exit(main())
