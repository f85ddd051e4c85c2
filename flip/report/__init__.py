"""The privacy report, its verification, and comparisons of runs."""
