"""From a path to its cases' files, reading no voxels."""
