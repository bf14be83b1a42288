"""Where Python meets the engine: every check and allocation, and no algorithm."""
