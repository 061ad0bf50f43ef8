"""`doctor` describes the machine, and `doctor --full` proves the whole trainer on it."""
