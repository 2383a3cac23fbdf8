"""`report`: rebuild a folder's page."""

from omtseg import storage
from omtseg.report import write_report


def report(folder: str) -> str:
    """Rebuild FOLDER/report.html from the results that another command saved there, and return its path.

    Example:
        webbrowser.open(report("runs/first"))
    """
    return write_report(storage.absolute(folder))
