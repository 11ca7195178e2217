"""Architecture search: a gated supernet proposes, short trainings decide."""
