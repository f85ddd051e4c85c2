"""Reads a user's own file: bytes to rows, rows to a header and columns, columns to labelled examples."""
