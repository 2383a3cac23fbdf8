"""Figures and one offline HTML page, made from a job's saved results."""

from omtseg.report.figures import figure_name
from omtseg.report.page import write_report
from omtseg.report.status import Status, recording

__all__ = ["Status", "figure_name", "recording", "write_report"]
