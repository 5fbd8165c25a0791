"""What every row of compare.py shares: checking, taking turns, statistics and reports."""
