import csv
import io

from finetune.data.columns import Columns
from finetune.data.validation import check_training_data


def check_data(source, protocol=None, **columns):
    return check_training_data(source, Columns(**columns), protocol)


def read_pairs(source, **columns):
    return [(row.input, row.label) for row in check_data(source, **columns).get_valid_rows()]


def format_table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()
