"""`check`: reads a data folder and reports its problems."""

from ..data import check_dataset

check = check_dataset
