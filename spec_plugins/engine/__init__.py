"""Run requests, which may join and leave between steps."""
