"""The gate: judges a model in every scenario with two witnesses, the trace and the cross-check.

Takes a loaded model, and returns its analysis with the evidence for a verdict. Start at `pipeline.py`.
"""

from rfcli.gate.baseline import Baseline
from rfcli.gate.bypasses import with_measured_bypasses
from rfcli.gate.first_trace import baseline_of
from rfcli.gate.pipeline import Asked, with_evidence
from rfcli.gate.question_pipeline import with_answers
from rfcli.gate.scope import require_known_frame, require_time_axis_is_sure
from rfcli.gate.start import part_after
