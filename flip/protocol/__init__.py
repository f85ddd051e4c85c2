"""What the server asks of a client, and what a client releases."""
