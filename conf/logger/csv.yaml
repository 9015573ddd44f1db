name: csv  # writes metrics.csv
