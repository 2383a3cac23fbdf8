"""From a folder or a zip of DICOM files to cases, by their headers alone.

Folders and files are often named after the patient, so no path of a DICOM file is ever put in a name or a message.
"""
