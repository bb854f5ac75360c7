"""`python -m hvdlm.train`, the form that launchers take."""

import sys

from hvdlm.cli.train import main

if __name__ == "__main__":
    sys.exit(main())
