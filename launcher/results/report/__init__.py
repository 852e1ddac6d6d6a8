"""The report: one HTML file that holds its data, its plotting library and its script."""
