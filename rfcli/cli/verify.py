"""`rfcli verify`: the analysis against the running model."""

from rfcli.cli import CHECK_FAILED, options
from rfcli.cli.reports import progress, show
from rfcli.project.jobs import Job


@options.for_targets(without="rate spacing")
def command(flags: Job, target: options.OneTarget, form: options.Format = options.TextOrJson.text) -> int:
    """Run the model, and exit 1 if it contradicts the analysis.

    It also measures what the analysis calls unknown.

    \b
    rfcli verify model.py:Net --shape 1,4,256
    """
    options.require_model(target, "verify")
    from rfcli.tools.verify.text import print_verification, verification_record
    from rfcli.tools.verify.verification import verify

    result = verify(options.job_for(target, flags), progress)
    show(form, verification_record(result), lambda screen, _: print_verification(screen, result))
    return CHECK_FAILED if result.agrees is False else 0
