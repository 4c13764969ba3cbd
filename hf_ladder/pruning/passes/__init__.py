"""Forward and backward passes over the calibration rows, and the statistics that they give."""
