train: null  # a path, or a list of paths or of {path, name, weight, pipeline, language, ...}
val: null  # null holds out about 5% of train
test: null
replay: auto  # general speech that training keeps right: auto is the package's own, and none is none
replay_ratio: null  # its seconds beside each second of a batch
style: auto  # case and punctuation: as_written, the starting model's (model), or that only if the text has none
join_share: 0.33  # of the batches, whose clips are laid end to end
general: null  # general speech that is only scored; null holds some out of your own replay
language: null  # for rows that name none; null detects it
codec: null  # decodes rows of audio_tokens

batch_duration: null  # padded seconds in one batch on one device, or auto to fill a GPU
batch_tokens: null  # padded tokens in one batch
temperature: 1.0  # sources with no weights are drawn by rows ** (1 / temperature)
tokens_per_epoch: null  # null is one pass
shuffle_buffer: null  # rows that are shuffled together

screen: true  # leaves out training rows that `check` calls errors, or whose audio is in test or general
# Training rows outside these bounds are left out.
min_duration: null
max_duration: null
min_tokens_per_second: null
max_tokens_per_second: null

speed_change: null  # the most that a training clip is sped up or slowed down, as a share
gain_db: 0.0  # the most that it is made louder or quieter
noise: null  # a folder of noise to mix in
noise_share: 0.5  # this and the next two are shares of the clips
reverb_share: 0.0
telephone_share: 0.0
token_splitting: 0.0  # the chance that a token is spelt with two smaller ones

num_workers: null
pin_memory: null
prefetch_factor: 2  # batches that each worker keeps ready
profile: false  # reports where loading time goes
probe_memory: null  # tries the largest batches first; null does so on a GPU
