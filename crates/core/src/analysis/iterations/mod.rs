//! Finds the period of a job.
