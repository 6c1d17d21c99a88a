"""Which kernel runs, and on what grid: a pure function of values that all ranks share."""
