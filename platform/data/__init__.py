"""Finding, reading and writing cases: storage, layouts, label schemes, NIfTI, views and shards."""
