"""Every option of every command, with its type, default, range and help.

The command line, the keywords of `rsnas.api` and the reference pages are all derived from here.
"""
