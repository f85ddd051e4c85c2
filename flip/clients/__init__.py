"""The client: it owns its data, its ledger and its noise."""
