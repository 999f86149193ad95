"""The plugin protocols. They import no torch, and they only ever gain members.

Plugins build only `Draft` and `Team`, and read the other dataclasses by name.
"""
