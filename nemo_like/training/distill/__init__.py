"""Distillation from the starting model: it labels speech once, and training holds the model to its labels.

That keeps a fine-tuned model good at general speech (replay), and teaches a student to use a short window.
In reading order: `distillation` is what the data module calls, `speech` cuts recordings into clips,
`examples` makes examples of them, `teacher` labels those, `labels` stores the result, and `replay` and
`dataset` bring it into training. `restyle` has the same teacher add case and punctuation to bare text.
"""
