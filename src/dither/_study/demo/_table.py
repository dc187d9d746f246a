"""A table that is bundled with scikit-learn, in its own units and with names that can be read."""

from sklearn.datasets import load_diabetes

from dither._reading import Table

SOURCE = "scikit-learn's diabetes table"
TARGET = "disease progression"
_NAMES = {
    "bmi": "body mass index",
    "bp": "blood pressure",
    "s1": "total cholesterol",
    "s2": "LDL",
    "s3": "HDL",
    "s4": "cholesterol / HDL",
    "s5": "log triglycerides",
    "s6": "blood sugar",
    "target": TARGET,
}


def diabetes() -> Table:
    """442 patients, and how far their disease had progressed a year later."""
    return Table(load_diabetes(as_frame=True, scaled=False).frame.rename(columns=_NAMES), [])
