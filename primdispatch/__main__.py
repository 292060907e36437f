"""`python -m primdispatch`."""

import sys

from primdispatch.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
