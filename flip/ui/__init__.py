"""The privacy practitioner's panel. It shows and asks; runs are processes of their own."""
