"""What the server asks of a client, and what a client releases.

Secure aggregation is in `masking`. Its noise, and how both epsilons follow from a stored run, are in `sharing`.
"""
