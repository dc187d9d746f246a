"""The HTML report of `dither fit`."""

from dither._report._page import page
