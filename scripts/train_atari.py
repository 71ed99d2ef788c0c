"""
Imitate an Atari player from pixels. This takes every flag of ``sb3-sail train``, which knows a game by its id:

    python scripts/train_atari.py --env ALE/Breakout-v5 --demos breakout.npz
"""

import sys

from sb3_sail.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
