"""
Imitate a MuJoCo expert. This takes every flag of ``sb3-sail train``:

    python scripts/train_mujoco.py --env Hopper-v5 --demos bundled:hopper --episodes 1
"""

import sys

from sb3_sail.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
