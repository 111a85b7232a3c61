"""`python -m hotloop` is the `hotloop` command."""

import sys

from hotloop.client.cli import main

sys.exit(main())
