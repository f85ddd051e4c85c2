"""The folders, keys and certificates of a deployment's machines."""
