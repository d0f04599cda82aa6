"""`rfcli export`: a model as a spec, or a spec as a model."""

from rfcli.cli import options
from rfcli.cli.reports import remark
from rfcli.project.files import check_writable, write_file
from rfcli.project.jobs import Job


@options.for_targets(without="layer spacing")
def command(flags: Job, target: options.OneTarget, output: options.Output = None, force: options.Force = False) -> None:
    """Write a model as a spec, or a spec as a PyTorch module.

    The file's ending, .yaml or .py, says which. Without -o the other form goes to standard output.

    \b
    rfcli export model.py:Net --shape 1,4,1024 -o net.yaml
    rfcli export net.yaml -o model.py
    """
    from rfcli.tools.export import exported

    if output:
        check_writable(output, overwrite=force, endings=(".yaml", ".yml", ".py"))
    text = exported(options.job_for(target, flags), output)
    if output:
        write_file(output, text.encode())
        remark(f"Wrote {output}.")
    else:
        print(text, end="")
