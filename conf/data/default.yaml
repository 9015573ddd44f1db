train: null  # a path, or a list of paths or of {path, language}
val: null  # null holds out about 5% of train
test: null
language: null  # for rows that name none; null detects it
batch_duration: null  # padded seconds in one batch on one device
num_workers: null
speed_change: null  # the most that a training clip is sped up or slowed down, as a share
