"""Plots. Private."""
