# Writes metrics.csv, and sends nothing anywhere.
name: csv
