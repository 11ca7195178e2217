"""The config of each command: its own options, its shared groups, and the rules between them."""
