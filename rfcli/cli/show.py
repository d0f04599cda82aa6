"""`rfcli show`: the taps of one output, in the terminal."""

from functools import partial

from rfcli.cli import options
from rfcli.cli.reports import show
from rfcli.project.jobs import Job
from rfcli.project.lengths import at_least


@options.for_targets()
def command(
    flags: Job,
    target: options.OneTarget,
    from_layer: options.From = None,
    object_size: options.ObjectSize = None,
    form: options.Format = options.TextOrJson.text,
) -> None:
    """Draw the taps of one output in the terminal.

    \b
    rfcli show vgg16 --layer features.16
    """
    from rfcli.tools.plot.terminal import print_taps, taps_record
    from rfcli.tools.plot.view import FieldView

    analysis = options.job_for(target, options.with_from(flags, from_layer)).analysis_from_its_start()
    view = FieldView.by_paths(analysis)
    record = taps_record(view, at_least(analysis.network, object_size, "--object"))
    show(form, record, partial(print_taps, view))
