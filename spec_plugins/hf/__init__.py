"""What this package knows of transformers: its private names, its caches and its architectures."""
