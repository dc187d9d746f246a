"""Plots, the verdict in words, and the HTML report. Private."""
