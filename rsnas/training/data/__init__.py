"""The input pipeline: cache the decoded examples, sample from them, and augment each crop."""
