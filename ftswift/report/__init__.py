"""What `ftswift report` and `ftswift env` show: an HTML page of runs, and a description of this machine."""
