"""The experiment and the table behind `dither demo`. Private."""
