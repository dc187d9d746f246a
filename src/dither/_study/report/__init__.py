"""The HTML report of `dither fit`."""

from dither._study.report._page import page
