"""What the ``sb3-sail`` command is made of: tasks, presets, run folders, evaluation and recording."""
