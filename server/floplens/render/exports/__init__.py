"""A report as a file. The editor exports too, so nothing here needs rich."""
