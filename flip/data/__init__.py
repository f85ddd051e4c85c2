"""Texts and labels: users' files, GLUE, the demo, and how they are divided among clients."""
