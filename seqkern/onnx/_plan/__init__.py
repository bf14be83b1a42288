"""Plans a whole frame of a model once, for the executor in _engine/frames."""
