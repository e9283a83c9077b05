"""From the records of `data=instruct` to token ids and labels."""
