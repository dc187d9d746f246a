"""The training loop behind `dither.fit`. Private."""
