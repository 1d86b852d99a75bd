"""Takes the steps of a run, and resumes one."""
