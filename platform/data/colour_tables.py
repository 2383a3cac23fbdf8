"""A task's classes with their names and colours, as 3D Slicer and ITK-SNAP read them."""

from omtseg.config.task import Task

SLICER_COLOURS = "colours-3d-slicer.ctbl"
ITK_SNAP_COLOURS = "colours-itk-snap.txt"


def colour_tables(task: Task) -> dict[str, bytes]:
    """Each viewer's file, by its name in a folder of masks."""
    slicer = ["# Color table file", "# value name red green blue alpha", "0 background 0 0 0 0"]
    itk_snap = ["# ITK-SnAP Label Description File", "# value red green blue alpha visible in-3D name"]
    itk_snap.append('0 0 0 0 0 0 0 "Clear Label"')
    for kind in sorted(task.classes, key=lambda kind: kind.values[0]):
        value, colour = kind.values[0], " ".join(map(str, kind.colour))
        name = kind.name.replace('"', "'")  # ITK-SNAP ends a name at a quote, and Slicer at a space
        slicer.append(f"{value} {'_'.join(name.split())} {colour} 255")
        itk_snap.append(f'{value} {colour} 1 1 1 "{name}"')
    files = {SLICER_COLOURS: slicer, ITK_SNAP_COLOURS: itk_snap}
    return {name: "\n".join([*lines, ""]).encode() for name, lines in files.items()}
