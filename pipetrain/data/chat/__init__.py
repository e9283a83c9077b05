"""From the records of `data=instruct` and `data=preference` to token ids and labels."""
