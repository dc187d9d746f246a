"""The experiment behind `dither demo`. Private, and built on the public interface alone."""
