"""Tests the guarantee by attacking it, on synthetic data. An audit can expose a fault, and can never prove privacy."""
