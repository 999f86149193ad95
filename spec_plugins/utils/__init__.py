"""Helpers that know nothing of speculation."""
