"""Scans as a scanner gives them: DICOM in and out, registration, and finding the brain."""
