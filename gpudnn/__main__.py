"""`python -m gpudnn` is the `gpudnn` command."""

import sys

from gpudnn.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
