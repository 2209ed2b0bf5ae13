"""A folder of results: the outputs, the table and the report."""
