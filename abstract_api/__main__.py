"""`python -m abstract_api`."""

import sys

from abstract_api._cli import main

sys.exit(main())
