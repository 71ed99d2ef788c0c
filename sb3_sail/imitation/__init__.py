"""What both algorithms use: cloning, the state encoder and the ratio model."""
