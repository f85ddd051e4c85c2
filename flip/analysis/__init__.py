"""What a plan or a finished run means: forecasts, totals and the privacy report."""
