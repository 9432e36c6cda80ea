"""Work beside training: jobs, their buffers and the worker process."""
