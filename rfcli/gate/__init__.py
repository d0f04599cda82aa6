"""The gate: judges a model in every scenario, with both witnesses.

In goes a loaded model. Out comes its analysis, with the evidence that a verdict rests on. Start at `pipeline.py`.
"""

from rfcli.gate.baseline import Baseline
from rfcli.gate.first_trace import baseline_of
from rfcli.gate.pipeline import Asked, with_evidence
from rfcli.gate.scope import require_known_frame, require_time_axis_is_sure
