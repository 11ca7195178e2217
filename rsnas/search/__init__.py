"""Neural architecture search: a net within limits on size and latency.

The default search, in `progressive`, prunes a trained net by the gates of `gates`. The package
`paper` holds the published one, which trains a supernet from scratch. Both end in the ranked
`candidates` that `report` writes.
"""
