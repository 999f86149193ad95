"""Find the installed drafters and verifiers."""
