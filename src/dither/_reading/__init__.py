"""From a file or a DataFrame to typed columns, and from those to numbers. It loads no torch."""

from dither._reading._cells import MissingCodes, cell_at
from dither._reading._column_encoders import CategoryEncoder, NumericEncoder, center_and_scale
from dither._reading._columns import as_dates, read_dates, read_numbers, read_times
from dither._reading._conventions import ReadOptions
from dither._reading._encoder import KNOWN, NEW, Column, Encoded, Encoder
from dither._reading._files import Table, read_table
from dither._reading._kinds import is_called_an_identifier, kind_of
from dither._reading._labels import Labels, known_labels
from dither._reading._limits import MOST_CLASSES
from dither._reading._names import (
    as_argument,
    as_text,
    counted,
    find_column,
    label_key,
    listed,
    matching_columns,
    quoted,
    tidy,
)
