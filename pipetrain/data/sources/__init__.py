"""The sources of data. `data=NAME` loads the module NAME in this folder, which defines:

- `load(context: SourceContext) -> Data`. Every rank calls it, and all must get the same samples.
- optionally `TASKS`, the values of `model.task` that its batches fit. Without it, every task is accepted.
- optionally `NEEDS_PATH = True`, to have a config without `data.path` refused.
- optionally `KEYS`, those that it reads of template, chat_template, train_on_prompts, split and subset. The others are
  refused. A source of records lists the last two, and so takes hub data sets.
- optionally a `Columns` under any name, or a function `columns(context)`, by which `pipetrain data` tells the columns
  that it uses.

A source with `NEEDS_PATH` gets `data.sources` for nothing, and `data.eval_path` if it uses `find_files`.
The constants must be literals, as config/data_sources.py reads them without importing the module.
"""
