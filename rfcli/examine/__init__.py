"""Examines a PyTorch model with both witnesses: the tracer, and the untraced model."""

from rfcli.examine.evidence import with_evidence
from rfcli.examine.timed import Timed
from rfcli.examine.timing import timed_trace
from rfcli.examine.vacuity import require_something_to_check
