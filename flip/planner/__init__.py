"""Chooses model, batch size and steps from public numbers, after McKenna et al. 2025 (arXiv 2501.18914)."""
