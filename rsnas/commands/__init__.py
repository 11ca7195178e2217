"""One function per command, which `rsnas.api` offers to other programs."""
