"""The record type of each command. `docs/reference/records.md` is made from these docstrings."""
