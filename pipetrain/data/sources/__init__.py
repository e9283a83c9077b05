"""The sources of data. `data=NAME` loads the module NAME in this folder, which defines:

- `load(context: SourceContext) -> Data`. Every rank calls it, and all must get the same samples.
- optionally `TASKS`, the values of `model.task` that its batches fit. Without it, every task is accepted.
- optionally `NEEDS_PATH = True`, to have a config without `data.path` refused.

The two constants must be literals, as config/data_sources.py reads them without importing the module.
"""
