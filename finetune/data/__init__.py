"""Files and Python objects to validated rows."""
