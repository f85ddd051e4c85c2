"""Run folders, and the private records that go with them: the index, progress and totals."""
