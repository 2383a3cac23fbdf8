"""Everything that touches Ray. It only schedules: the work is done by plain functions from other folders."""
