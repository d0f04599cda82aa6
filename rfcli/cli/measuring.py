"""The commands that run the real model."""

from rfcli.cli import options
from rfcli.cli.running import progress, running
from rfcli.errors import RfcliError
from rfcli.expectations import Expectations
from rfcli.targets import is_spec


def _require_model(target: str, command: str) -> None:
    if is_spec(target):
        raise RfcliError(f"{command} runs a PyTorch model; `rfcli export {target} -o model.py` makes one of a spec")


def verify(
    target: options.OneTarget,
    layer: options.Layer = None,
    form: options.Format = options.TextOrJson.text,
    shape: options.Shape = None,
    layout: options.Layout = None,
    dtype: options.Dtype = None,
    arg: options.Arg = None,
) -> None:
    """Run the model, and exit 1 if it contradicts the analysis.

    It also measures what the analysis calls unknown.

    \b
    rfcli verify model.py:Net --shape 1,4,256
    """
    _require_model(target, "verify")
    from rfcli.probe.verify import verify
    from rfcli.report.verification import print_verification, verification_record

    job = options.job_for(target, options.flagged(shape, layout, dtype, arg, None, Expectations(layer)))
    result = verify(job, progress)
    with running() as run:
        run.show(form, result, verification_record, print_verification)
        run.require(result.agrees is not False)
