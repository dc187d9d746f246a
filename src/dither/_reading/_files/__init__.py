"""Finds the table in a file of any format."""

from dither._reading._files._table import Table, read_table
