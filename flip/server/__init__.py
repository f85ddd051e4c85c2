"""The server: rounds, aggregation, evaluation and checkpoints."""
