"""``python -m sb3_sail`` is the ``sb3-sail`` command."""

import sys

from sb3_sail.cli import main

if __name__ == "__main__":
    sys.exit(main())
