"""The cluster connection and the jobs. Ray only schedules: the work is done by plain functions from other folders."""
