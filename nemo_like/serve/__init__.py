"""`nemo-like serve`: OpenAI's audio API over HTTP.

`run` starts and stops the server. In `app`, a request passes the `guard`, and `protocol` reads its fields.
A thread of its own then reads its `upload` into windows, which the `scheduler` decodes in shared batches.
"""
