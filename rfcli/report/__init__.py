"""A report, and the forms in which it prints."""

from rfcli.report.model import Report, View

__all__ = ["Report", "View"]
