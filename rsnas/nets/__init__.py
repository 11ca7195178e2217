"""The nets, the documents that describe their architectures, and the registry of both."""
