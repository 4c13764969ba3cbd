"""From a rung to the same rung with a code of a few bits for each survivor."""
