"""`python -m pipetrain`."""

import sys

from pipetrain.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
