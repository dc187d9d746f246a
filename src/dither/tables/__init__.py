"""Tables: reading files, encoding columns, and the scikit-learn estimators."""
