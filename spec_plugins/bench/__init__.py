"""The benchmark behind `spec-plugins bench`."""
